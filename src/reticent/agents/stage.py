"""The interface of a stage. A policy is an encoder, a short sequence of stages and an action head."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.agents.layers import Linear
from reticent.channel.noise import NoiseDistribution, identify_distributions
from reticent.neighbors import NeighborTable

Features = Float[Array, "time env agent hidden"]


class ActorInput(eqx.Module):
    """The actors' input before communication. Only `active_mask` and `is_first` reveal other agents.

    Attributes:
        observation: Each agent's normalized observation.
        active_mask: Which agents are present.
        is_first: Which agents are in the first step of their episode.
        action_mask: Which actions are legal. None allows all.
        edge_features: The task's features of each outgoing edge.
        hops: Current path lengths, if the agents move. They decide which peers are within a range, and
            are not an input of any network.
        neighbors: The current peers, if the neighbor table moves. Only graphs read them.
        distances: The length of each edge, if a radio needs it. Only the channel reads them.
    """

    observation: Float[Array, "time env agent feature"]
    active_mask: Bool[Array, "time env agent"]
    is_first: Bool[Array, "time env agent"]
    action_mask: Bool[Array, "time env agent action"] | None
    edge_features: Float[Array, "time env agent slot edge_feature"]
    hops: Int[Array, "time env agent slot"] | None = None
    neighbors: NeighborTable | None = None
    distances: Float[Array, "time env agent slot"] | None = None

    @property
    def continuing_mask(self) -> Bool[Array, "time env agent 1"]:
        """Which agents are active and keep their state from the previous step."""
        return (self.active_mask & ~self.is_first)[..., None]


class Cue(eqx.Module):
    """The policy context: inputs that the trainer or the user sets, not the environment.

    Attributes:
        budget: Each environment's communication budget, as a fraction of the full cost.
        anneal_factor: (1 - progress)^2, which decays from 1 to 0 over training. It is 0 in evaluation.
        sample_actions: Maps features to the actions that they give under this step's noise. The policy
            sets it before it calls its stages.
    """

    budget: Float[Array, " env"]
    anneal_factor: Float[Array, ""] | float = 0.0
    sample_actions: Callable[[Features], Array] | None = eqx.field(static=True, default=None)


class AbstractStage(eqx.Module):
    """Maps features to features over a sequence of steps: one in a rollout, and all of them in the loss.

    Only a stateful stage scans over time. The others process all steps in one matrix product.
    """

    export_error: ClassVar[str] = ""
    """The reason why the stage cannot run for one agent alone. Empty if it can."""

    def init_state(self, env_count: int, agent_count: int) -> PyTree[Array]:
        """Return the initial carry of `agent_count` agents in `env_count` environments."""
        return None

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> PyTree[Array]:
        """Sample one environment's noise for `step_count` steps. It must not depend on any parameter."""
        return None

    def get_noise_distributions(self) -> PyTree[NoiseDistribution]:
        """Name the distribution of each array of `sample_noise`, in leaf order, for the export's manifest."""
        return identify_distributions(
            self.sample_noise, f"Override {type(self).__name__}.get_noise_distributions."
        )

    @abc.abstractmethod
    def __call__(
        self,
        carry: PyTree[Array],
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: PyTree[Array],
        draw: PyTree[Array],
    ) -> tuple[PyTree[Array], Features, PyTree[Array]]:
        """Return the next carry, the new features, and None, an `ExchangeOutput` or a tuple of them.

        Args:
            carry: The state before the first step.
            features: The output of the previous stage.
            actor_input: Observations, masks and edge features.
            cue: The policy context.
            noise: The result of `sample_noise`, with leading axes (time, env).
            draw: None in a rollout. In the loss, the samples that the rollout's outputs stored.
        """


class Dense(AbstractStage):
    """A ReLU layer without communication. It makes a silent policy as deep as one with an exchange."""

    layer: Linear

    def __call__(
        self, carry: None, features: Features, actor_input: ActorInput, cue: Cue, noise: None, draw: None
    ) -> tuple[None, Features, None]:
        return None, jax.nn.relu(self.layer(features)), None
