"""Link models: what happens to a message between its sender and its receiver's aggregator.

A new model is one subclass of `AbstractLinkModel`, passed to `Kit.add_link_model`. A built-in one is
decorated with `register_link_model`, and reads its fields of `ChannelSettings` in `from_settings`.
"""

import abc
import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.channel.messages import Messages
from reticent.channel.noise import NoiseDistribution, identify_distributions
from reticent.config.channel import ChannelSettings
from reticent.errors import UsageError
from reticent.graph import Graph
from reticent.neighbors import MovingGraph
from reticent.user_code import import_reference, wrap_user_errors

type LinkPhase = Literal["outgoing", "incoming", "buffer"]
"""Where a model acts. The phases run in this order:

- "outgoing": in the network, with messages indexed by sender. They have been metered as sent.
- "incoming": in the network, with messages indexed by receiver. What remains is metered as delivered.
- "buffer": inside the receiver. Requests skip it, and it is the only phase that an exported agent keeps.
"""


@dataclass(frozen=True)
class Traffic:
    """The messages that pass through a link model.

    Attributes:
        messages: Payloads and masks, with leading axes (time, env).
        copies: How many copies of each message survive. Copies after the first are metered as delivered
            at the end of the outgoing phase, and later phases see only one.
    """

    messages: Messages
    copies: Int[Array, "time env agent slot"] | int = 1

    def drop_messages(self, keep_mask: Bool[Array, "time env agent slot"]) -> "Traffic":
        """Drop every copy of the messages where `keep_mask` is False."""
        return Traffic(Messages(self.messages.payload, self.messages.mask * keep_mask), self.copies)


@dataclass(frozen=True)
class LinkContext:
    """The topology that a link model acts on.

    Attributes:
        graph: The channel's neighbor table.
        continuing_mask: Whether each agent is active and was already there in the previous step.
        dynamic_hops: If the agents move, each edge's current path length, equal in both directions.
    """

    graph: Graph
    continuing_mask: Bool[Array, "time env agent 1"]
    dynamic_hops: Int[Array, "time env agent slot"] | None

    @property
    def hops(self) -> np.ndarray | Array:
        """The path length of each outgoing edge."""
        return self.graph.hops if self.dynamic_hops is None else self.dynamic_hops

    @property
    def receiving_mask(self) -> Bool[Array, "time env agent #slot"]:
        """Where a message in transit stays valid: its receiver is the same, and so is the slot's peer."""
        if isinstance(self.graph, MovingGraph):
            return self.graph.get_continuing_edges(self.continuing_mask)
        return self.continuing_mask


class AbstractLinkModel(abc.ABC):
    """A transformation of the traffic on all edges, with optional state and noise. It has no parameters."""

    phase: ClassVar[LinkPhase] = "outgoing"

    @property
    def state_key(self) -> str:
        """The key of the model's state in `ChannelState`, and so in checkpoints."""
        return type(self).__name__

    def init_state(self, graph: Graph, env_count: int, payload_size: int) -> PyTree[Array]:
        """Return the state that is carried between steps: arrays with a leading env axis, or None.

        Args:
            graph: The channel's neighbor table.
            env_count: The number of parallel environments.
            payload_size: The number of values in a message.
        """
        return None

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree[Array]:
        """Sample one environment's noise from `key`, for edges of `shape` (time, agent, slot)."""
        return None

    def get_noise_distributions(self, edge_shape: tuple[int, ...]) -> PyTree[NoiseDistribution]:
        """Name the distribution of each array of `sample_noise`. Export needs it in the buffer phase only."""
        return identify_distributions(
            lambda key, step_count: self.sample_noise(key, (step_count, *edge_shape)),
            f"Override {type(self).__name__}.get_noise_distributions.",
        )

    @abc.abstractmethod
    def apply(
        self, state: PyTree[Array], traffic: Traffic, context: LinkContext, noise: PyTree[Array]
    ) -> tuple[PyTree[Array], Traffic]:
        """Transform a sequence of steps, and return the state after the last one with the new traffic.

        Args:
            state: The state before the first step.
            traffic: One step in a rollout, and all steps in the loss. A stateful model scans over time.
            context: The topology in these steps.
            noise: The result of `sample_noise`, with leading axes (time, env).
        """


class AbstractBuiltinLinkModel(AbstractLinkModel):
    """A link model that is part of every channel, and has no effect under the default settings."""

    @classmethod
    @abc.abstractmethod
    def from_settings(cls, settings: ChannelSettings) -> Self:
        """Build the model from its fields of `settings`."""


BUILTIN_LINK_MODELS: list[type[AbstractBuiltinLinkModel]] = []
"""In order of definition. A model's index selects its random key, so define new ones last."""


def register_link_model[Model: AbstractBuiltinLinkModel](model_class: type[Model]) -> type[Model]:
    """Add `model_class` to the built-in link models."""
    BUILTIN_LINK_MODELS.append(model_class)
    return model_class


def make_link_models(settings: ChannelSettings) -> tuple[AbstractLinkModel, ...]:
    """Build every built-in link model from `settings`, and then the user's."""
    models = tuple(model_class.from_settings(settings) for model_class in BUILTIN_LINK_MODELS)
    if not settings.link_model:
        return models
    model_class = import_reference(settings.link_model)
    if not (isinstance(model_class, type) and issubclass(model_class, AbstractLinkModel)):
        raise UsageError(f"link_model={settings.link_model} must subclass reticent.parts.AbstractLinkModel.")
    with wrap_user_errors(f"The constructor of {settings.link_model}"):
        return *models, model_class()


@register_link_model
@dataclass(frozen=True, eq=False)
class PacketLoss(AbstractBuiltinLinkModel):
    """Independent or burst loss. A copy survives with probability (1 - `probability`)^hops.

    A message arrives if any of its copies does. In a burst, an edge keeps its uniform sample for several
    steps, and all copies share it. The state is that sample, or -1 before the edge's first one.

    Attributes:
        probability: The probability that one hop drops a copy. None is lossless and samples no noise.
        burst_length: The mean number of steps that an edge keeps its sample. 1 is independent loss.
    """

    state_key = "weather"  # The spelling of checkpoint format 1.

    probability: Float[ArrayLike, ""] | None
    burst_length: float = 1.0

    @classmethod
    def from_settings(cls, settings: ChannelSettings) -> Self:
        return cls(settings.loss if settings.loss > 0 else None, settings.burst)

    def init_state(self, graph: Graph, env_count: int, payload_size: int) -> Array | None:
        return -jnp.ones((env_count, *graph.peer.shape)) if self.burst_length > 1 else None

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array | None:
        return None if self.probability is None else jax.random.uniform(key, shape)

    def apply(
        self, state: Array | None, traffic: Traffic, context: LinkContext, noise: Array
    ) -> tuple[Array | None, Traffic]:
        if self.probability is None:
            return state, traffic
        survival_probability = (1 - self.probability) ** context.hops
        if state is None:
            surviving_copies = _sample_binomial(traffic.copies, survival_probability, noise)
        else:
            state, burst_noise = jax.lax.scan(self._step_burst_state, state, noise)
            surviving_copies = traffic.copies * (burst_noise < survival_probability)
        return state, Traffic(traffic.messages, surviving_copies).drop_messages(surviving_copies > 0)

    def _step_burst_state(self, burst_state: Array, noise: Array) -> tuple[Array, Array]:
        """End a burst where `noise` < 1 / `burst_length`, and rescale that noise into the next sample."""
        rescaled_noise = noise * self.burst_length
        next_sample = jnp.where(rescaled_noise < 1, rescaled_noise, burst_state)
        burst_state = jnp.where(burst_state < 0, noise, next_sample)
        return burst_state, burst_state


def _sample_binomial(trial_count: Array | int, probability: ArrayLike, uniform: Array) -> Array:
    """Sample Binomial(`trial_count`, `probability`) by inverting its survival function at `uniform`.

    `trial_count` must be static, which holds for the first outgoing model.
    """
    trials = int(trial_count)
    masses = [
        math.comb(trials, successes) * probability**successes * (1 - probability) ** (trials - successes)
        for successes in range(trials, 0, -1)
    ]
    is_at_least = [uniform < tail_mass for tail_mass in itertools.accumulate(masses)]
    return jnp.stack(is_at_least).sum(0)


@register_link_model
@dataclass(frozen=True, eq=False)
class Delay(AbstractBuiltinLinkModel):
    """Latency for each hop. The state is each receiver's queue of messages.

    Attributes:
        steps_per_hop: The latency, in steps. It sets the length of the queue.
        reduced_steps: Replaces it by a value from 1 to `steps_per_hop`, which may be traced.
    """

    phase = "incoming"
    state_key = "in_flight"  # The spelling of checkpoint format 1.

    steps_per_hop: int
    reduced_steps: Int[ArrayLike, ""] | None = None

    @property
    def latency(self) -> Int[ArrayLike, ""]:
        """The steps that a message takes for each hop."""
        return self.steps_per_hop if self.reduced_steps is None else self.reduced_steps

    @classmethod
    def from_settings(cls, settings: ChannelSettings) -> Self:
        return cls(settings.delay)

    def init_state(self, graph: Graph, env_count: int, payload_size: int) -> Messages | None:
        queue_length = self.steps_per_hop * graph.max_hops
        if queue_length == 0:
            return None
        return Messages.create_empty((env_count, queue_length, *graph.peer.shape), payload_size)

    def apply(
        self, state: Messages | None, traffic: Traffic, context: LinkContext, noise: None
    ) -> tuple[Messages | None, Traffic]:
        if state is None:
            return state, traffic

        def step_queue(
            queue: Messages, inputs: tuple[Messages, Array, Array | None]
        ) -> tuple[Messages, Messages]:
            incoming, continuing_mask, dynamic_hops = inputs
            # A message for an agent that has left must not reach the new agent at the same index.
            queue = Messages(queue.payload, queue.mask * continuing_mask[:, None])
            if dynamic_hops is None:
                return self._step_static_queue(queue, incoming.broadcast_payload(), context.graph)
            return _step_arrival_queue(queue, incoming.broadcast_payload(), self.latency * dynamic_hops)

        steps = (traffic.messages, context.receiving_mask, context.dynamic_hops)
        state, due = jax.lax.scan(step_queue, state, steps)
        return state, Traffic(due)

    def _step_static_queue(
        self, queue: Messages, incoming: Messages, graph: Graph
    ) -> tuple[Messages, Messages]:
        """Return the next queue and the due messages. The queue is ordered by age, newest first."""
        agent, slot = np.indices(graph.peer.shape)
        due_index = self.latency * np.maximum(graph.incoming_hops, 1) - 1  # An edge of 0 hops is empty.
        due = jax.tree.map(lambda leaf: leaf[:, due_index, agent, slot], queue)
        return jax.tree.map(
            lambda new, old: jnp.concatenate([new[:, None], old[:, :-1]], 1), incoming, queue
        ), due


def _step_arrival_queue(
    queue: Messages, incoming: Messages, latency: Int[ArrayLike, "env agent slot"]
) -> tuple[Messages, Messages]:
    """Return the next queue and the due messages. The queue is ordered by arrival, earliest first.

    Of two messages that are due on one edge in the same step, the newer replaces the older. A message whose
    `latency` is 0 is not queued.
    """
    due = jax.tree.map(lambda leaf: leaf[:, 0], queue)
    shifted = jax.tree.map(lambda leaf: jnp.roll(leaf.at[:, 0].set(0), -1, axis=1), queue)
    remaining_steps = 1 + jnp.arange(queue.mask.shape[1])[:, None, None]
    insert_mask = (remaining_steps == jnp.expand_dims(latency, 1)) & (incoming.mask[:, None] > 0)
    payload = jnp.where(insert_mask[..., None], incoming.payload[:, None], shifted.payload)
    return Messages(payload, jnp.maximum(insert_mask, shifted.mask)), due


@register_link_model
@dataclass(frozen=True)
class HoldLatest(AbstractBuiltinLinkModel):
    """If `enabled`, an inbox keeps each peer's last message until the next, or until either agent leaves."""

    phase = "buffer"
    state_key = "latest"  # The spelling of checkpoint format 1.

    enabled: bool = True

    @classmethod
    def from_settings(cls, settings: ChannelSettings) -> Self:
        return cls(settings.inbox == "latest")

    def init_state(self, graph: Graph, env_count: int, payload_size: int) -> Messages | None:
        return Messages.create_empty((env_count, *graph.peer.shape), payload_size) if self.enabled else None

    def apply(
        self, state: Messages | None, traffic: Traffic, context: LinkContext, noise: None
    ) -> tuple[Messages | None, Traffic]:
        if state is None:
            return state, traffic

        def step_buffer(buffer: Messages, inputs: tuple[Messages, Array]) -> tuple[Messages, Messages]:
            incoming, keep_mask = inputs
            buffer = Messages(buffer.payload, buffer.mask * keep_mask).overwrite(incoming)
            return buffer, buffer

        keep_mask = context.graph.get_continuing_edges(context.continuing_mask)
        state, inbox = jax.lax.scan(step_buffer, state, (traffic.messages, keep_mask))
        return state, Traffic(inbox)


@register_link_model
@dataclass(frozen=True, eq=False)
class Jitter(AbstractBuiltinLinkModel):
    """Delays each message by a uniformly random 0 to `max_steps` steps. One can overtake another."""

    phase = "incoming"

    max_steps: int

    @classmethod
    def from_settings(cls, settings: ChannelSettings) -> Self:
        return cls(settings.jitter)

    def init_state(self, graph: Graph, env_count: int, payload_size: int) -> Messages | None:
        shape = (env_count, self.max_steps, *graph.peer.shape)
        return Messages.create_empty(shape, payload_size) if self.max_steps else None

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array | None:
        return jax.random.uniform(key, shape) if self.max_steps else None

    def apply(
        self, state: Messages | None, traffic: Traffic, context: LinkContext, noise: Array
    ) -> tuple[Messages | None, Traffic]:
        if state is None:
            return state, traffic

        def step_queue(queue: Messages, inputs: tuple[Messages, Array, Array]) -> tuple[Messages, Messages]:
            incoming, receiving_mask, latency = inputs
            queue = Messages(queue.payload, queue.mask * receiving_mask[:, None])
            queue, due = _step_arrival_queue(queue, incoming.broadcast_payload(), latency)
            return queue, due.overwrite(Messages(incoming.payload, incoming.mask * (latency == 0)))

        latency = (noise * (self.max_steps + 1)).astype(int)
        state, due = jax.lax.scan(step_queue, state, (traffic.messages, context.receiving_mask, latency))
        return state, Traffic(due)


@register_link_model
@dataclass(frozen=True, eq=False)
class LinkLoss(AbstractBuiltinLinkModel):
    """Independent loss on single links. Each of `entries` is a sender, a receiver and a probability."""

    entries: list[list]

    @classmethod
    def from_settings(cls, settings: ChannelSettings) -> Self:
        return cls(settings.link_loss)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array | None:
        return jax.random.uniform(key, shape) if self.entries else None

    def apply(
        self, state: None, traffic: Traffic, context: LinkContext, noise: Array
    ) -> tuple[None, Traffic]:
        if not self.entries:
            return state, traffic
        probability = np.zeros(context.graph.peer.shape)
        for sender, receiver, link_probability in self.entries:
            probability[sender, context.graph.peer[sender] == receiver] = link_probability
        return state, traffic.drop_messages(noise >= probability)

    def validate_links(self, graph: Graph) -> None:
        """Raise `UsageError` unless every entry is an edge of `graph`."""
        for sender, receiver, _ in self.entries:
            if sender >= graph.agent_count or sender == receiver or receiver not in graph.peer[sender]:
                raise UsageError(
                    f"link_loss names the link from {sender} to {receiver}, which the task lacks."
                )
