"""Minimum and maximum green times. They restrict the actions, so they hold in both simulators."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from reticent.errors import TaskError
from reticent.tasks.signals.lights import get_light_sequence
from reticent.tasks.signals.network import pad_rows
from reticent.tasks.signals.scenario import ControlConfig, Signal

NO_LIMIT = 2**30

AgentIntegers = Int[Array, "*batch agent"]


class GreenLimits:
    """The limits of `signals` under `control`. `green_seconds` is how long a signal has shown its `phase`.

    Raises:
        TaskError: If a phase could end neither before its maximum nor after its minimum.
    """

    def __init__(self, signals: Sequence[Signal], control: ControlConfig) -> None:
        self.interval_seconds = control.interval_seconds
        self.agents = np.arange(len(signals))
        self.phase_counts = np.array([len(signal.phases) for signal in signals])
        self.min_seconds = pad_rows([signal.min_green_seconds for signal in signals], 0)
        max_seconds = pad_rows([signal.max_green_seconds for signal in signals], 0)
        self.max_seconds = np.where(
            (max_seconds > 0) & (self.phase_counts[:, None] > 1), max_seconds, NO_LIMIT
        )
        # By agent, previous phase and phase: the seconds of a step in which the phase is shown.
        self.shown_seconds = np.zeros((*self.min_seconds.shape, self.min_seconds.shape[1]), int)
        for agent, signal in enumerate(signals):
            for previous_phase, phase in itertools.product(range(len(signal.phases)), repeat=2):
                states = get_light_sequence(signal, control, previous_phase, phase)
                self.shown_seconds[agent, previous_phase, phase] = states.count(signal.phases[phase])
                self._validate_phase(signal, agent, phase, states.count(signal.phases[phase]))

    def get_action_mask(
        self, phase: AgentIntegers, green_seconds: AgentIntegers
    ) -> Bool[Array, "*batch agent phase"]:
        """Return the phases that the limits allow in the next step. It includes padding."""
        must_hold, must_switch = self._find_binding_limits(phase, green_seconds)
        is_current = phase[..., None] == np.arange(self.min_seconds.shape[1])
        return jnp.where(is_current, ~must_switch[..., None], ~must_hold[..., None])

    def enforce_limits(
        self, phase: AgentIntegers, green_seconds: AgentIntegers, requested_phase: AgentIntegers
    ) -> tuple[AgentIntegers, AgentIntegers]:
        """Return the next phase and its `green_seconds`. At its maximum, a phase yields to its successor."""
        must_hold, must_switch = self._find_binding_limits(phase, green_seconds)
        next_phase = jnp.where(must_hold, phase, requested_phase)
        next_phase = jnp.where(
            must_switch & (next_phase == phase), (phase + 1) % self.phase_counts, next_phase
        )
        shown_seconds = jnp.asarray(self.shown_seconds)[self.agents, phase, next_phase]
        return next_phase, shown_seconds + green_seconds * (next_phase == phase)

    def _find_binding_limits(self, phase: AgentIntegers, green_seconds: AgentIntegers) -> tuple[Array, Array]:
        must_hold = green_seconds < jnp.asarray(self.min_seconds)[self.agents, phase]
        must_switch = (
            green_seconds + self.interval_seconds > jnp.asarray(self.max_seconds)[self.agents, phase]
        )
        return must_hold, must_switch

    def _validate_phase(self, signal: Signal, agent: int, phase: int, first_seconds: int) -> None:
        low, high = self.min_seconds[agent, phase], self.max_seconds[agent, phase]
        further_steps = math.ceil(max(low - first_seconds, 0) / self.interval_seconds)
        if (shortest := first_seconds + further_steps * self.interval_seconds) > high:
            raise TaskError(
                f"Phase {phase} of signal {signal.id} has min_green={low} and max_green={high}, but at "
                f"interval={self.interval_seconds} it can last {shortest} s at the least. "
                "Lower --interval, or set --min-green and --max-green."
            )
