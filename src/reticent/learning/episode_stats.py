"""Per-episode sums of reward, communication cost and task metrics, and the ratios reported from them."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.channel.meter import CommCost
from reticent.channel.radio import RadioStats
from reticent.environments.base import AbstractVectorEnv

RADIO_METRIC_NAMES = {"frames": "transmission_rate", "load": "channel_load", "bytes": "bytes_on_air"}

Ratio = tuple[Array, Array]
"""A metric as (numerator, denominator). To aggregate it, sum each and then divide."""


class EpisodeStats(eqx.Module):
    """Sums over one step or one episode, with any leading batch axes.

    Attributes:
        steps: Number of environment steps.
        reward: Team reward, without reward shaping.
        agent_steps: Number of active agents, summed over steps.
        active_edge_count: Number of edges between active agents, summed over steps.
        comm_cost: Messages and bits sent.
        metrics: The task's metrics, by name.
        range_stats: `range` and `range_cost`, summed over agents. Empty unless the policy chooses ranges.
        paper_message_count: The messages that the method's paper counts. None if it counts all of them.
        radio_stats: The radio's readings. Empty on links.
    """

    steps: Float[Array, "..."]
    reward: Float[Array, "..."]
    agent_steps: Float[Array, "..."]
    active_edge_count: Float[Array, "..."]
    comm_cost: CommCost
    metrics: dict[str, Float[Array, "..."]]
    range_stats: dict[str, Float[Array, "..."]]
    paper_message_count: Float[Array, "..."] | None = None
    radio_stats: RadioStats = eqx.field(default_factory=dict)

    @property
    def usage_ratio(self) -> Ratio:
        """The numerator and denominator of `usage`: messages sent, and active edges."""
        return self.comm_cost.messages, self.active_edge_count

    @property
    def transmission_count(self) -> Float[Array, "..."]:
        """What a link method's budget limits: messages, or on a radio frames."""
        return self.radio_stats.get("frames", self.comm_cost.messages)

    @property
    def opportunity_count(self) -> Float[Array, "..."]:
        """The `transmission_count` at a budget of 1: active edges, or on a radio agents with a peer."""
        return self.radio_stats.get("senders", self.active_edge_count)

    def accumulate(self, step_stats: "EpisodeStats", final_metrics: tuple[str, ...]) -> "EpisodeStats":
        """Add `step_stats` to the episode. The `final_metrics` keep their latest value instead of a sum."""
        totals = jax.tree.map(jnp.add, self, step_stats)
        latest_values = {name: step_stats.metrics[name] for name in final_metrics}
        return dataclasses.replace(totals, metrics=totals.metrics | latest_values)

    def get_ratios(self, agent_count: int) -> dict[str, Ratio]:
        """Return the reward and communication metrics, for a task with `agent_count` agent slots."""
        ratios = {"reward": (self.reward, self.steps), "usage": self.usage_ratio}
        if self.paper_message_count is not None:
            ratios["usage_declared"] = self.paper_message_count, self.active_edge_count
        ratios["usage_all_slots"] = self.comm_cost.messages, self.steps * agent_count * (agent_count - 1)
        ratios["bits"] = self.comm_cost.bits, self.agent_steps
        for name, total in self.range_stats.items():
            ratios[name] = total, self.agent_steps
        for name, total in self.radio_stats.items():
            if name in RADIO_METRIC_NAMES:
                ratios[RADIO_METRIC_NAMES[name]] = total, self.agent_steps
        return ratios

    def get_task_ratios(self, env: AbstractVectorEnv) -> dict[str, Ratio]:
        """Return the metrics of `env`'s task. Each entry of `self` must be a completed episode, or zeros."""
        episode_count = (self.steps > 0).astype(float)
        ratios: dict[str, Ratio] = {}
        if env.episodic:
            ratios["return"] = self.reward, episode_count
            ratios["length"] = self.steps, episode_count
        for name, total in self.metrics.items():
            ratios[name] = total, (episode_count if name in env.final_metrics else self.steps)
        return ratios
