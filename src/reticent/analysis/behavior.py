"""Statistics of a policy's behavior: which agents send to which, when, and where events occur."""

from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from reticent.agents.policy import Policy
from reticent.analysis.statistics import divide_or_nan, to_rounded_list
from reticent.environments.base import AbstractVectorEnv
from reticent.graph import Graph
from reticent.learning.episode_stats import EpisodeStats
from reticent.learning.rollout import Rollout

MAX_TABULATED_AGENTS = 50
"""A task with more agents gets no per-agent tables."""
TIME_BIN_COUNT = 20
QUANTILE_COUNT = 21
SIGNIFICANT_DIGITS = 3
HOP_COUNT_STRIDE = 4
"""Messages are counted by hop distance on every fourth step, which is a quarter of the work."""


class StepSums(eqx.Module):
    """Sums over episodes, for each step of an episode.

    Attributes:
        active_count: Episodes in which each agent is active.
        range_stats: The range and the range cost of each agent, by name. Empty for link methods.
        metrics: The task's metrics, by name.
        episode_count: Episodes that have not ended.
    """

    active_count: Float[Array, "step agent"]
    range_stats: dict[str, Float[Array, "step agent"]]
    metrics: dict[str, Float[Array, " step"]]
    episode_count: Float[Array, " step"]


class UsageCounts(eqx.Module):
    """The numerator and denominator of `usage`, binned by agent pair or by hop distance.

    Attributes:
        sent: Messages sent.
        active: Active edges, each of which could have carried a message.
    """

    sent: Float[Array, "..."]
    active: Float[Array, "..."]

    def compute_usage(self) -> np.ndarray:
        """Return the usage of each bin, with NaN where no edge was active."""
        return divide_or_nan(np.asarray(self.sent), np.asarray(self.active))


class TotalSums(eqx.Module):
    """Sums over episodes and steps.

    Attributes:
        message_counts: Messages that were "sent", "delivered" and "withheld". An absent key means 0.
        event_heatmap: The sum of the task's `Outcome.marks`, if it has any.
        pair_counts: By sender and receiver. None without messages or above `MAX_TABULATED_AGENTS`.
        hop_counts: By hop distance, from 1. None also if the task has no distances.
    """

    message_counts: dict[str, Float[Array, ""]]
    event_heatmap: Float[Array, "row column"] | None
    pair_counts: UsageCounts | None
    hop_counts: UsageCounts | None


class BehaviorStats(eqx.Module):
    """The sums that `summarize_behavior` needs. Those of two batches of episodes add leaf by leaf.

    Attributes:
        by_step: The sums that keep the time axis.
        totals: The sums that do not.
    """

    by_step: StepSums
    totals: TotalSums

    def merge_segments(self, horizon: int) -> "BehaviorStats":
        """Remove the leading axes `[device, segment]`: add devices, and join segments to `horizon` steps."""
        by_step = jax.tree.map(lambda leaf: leaf.sum(0).reshape(-1, *leaf.shape[3:])[:horizon], self.by_step)
        totals = jax.tree.map(lambda leaf: leaf.sum((0, 1)), self.totals)
        return BehaviorStats(by_step, totals)


@dataclass(frozen=True)
class BehaviorSummary:
    """What a report shows of a policy. A field is None if it does not apply; NaN marks an empty bin.

    Attributes:
        steps: The mean step of each time bin, counted from 1.
        primary_metric: The name of the task's primary metric.
        primary_metric_by_step: Its mean in each time bin.
        primary_metric_quantiles: Evenly spaced quantiles of its mean per episode.
        event_heatmap: Events per episode in each cell of the task's map.
        usage_by_pair: Usage by sender and receiver.
        usage_by_hops: Usage by hop distance, from 1.
        range_by_step: The mean range by time bin and agent.
    """

    steps: np.ndarray
    primary_metric: str | None
    primary_metric_by_step: np.ndarray | None
    primary_metric_quantiles: np.ndarray | None
    event_heatmap: np.ndarray | None
    usage_by_pair: np.ndarray | None
    usage_by_hops: np.ndarray | None
    range_by_step: np.ndarray | None

    def to_dict(self) -> dict[str, object]:
        """Return the content of `behaviour.json`."""
        arrays = {
            "steps": self.steps,
            "headline_by_step": self.primary_metric_by_step,
            "headline_quantiles": self.primary_metric_quantiles,
            "marks": self.event_heatmap,
            "usage_by_pair": self.usage_by_pair,
            "usage_by_hops": self.usage_by_hops,
            "range_by_step": self.range_by_step,
        }
        lists = {
            key: to_rounded_list(array, SIGNIFICANT_DIGITS)
            for key, array in arrays.items()
            if array is not None
        }
        return lists | {"headline": self.primary_metric}


def compute_behavior_stats(
    rollout: Rollout, step_mask: Bool[Array, "time env"], policy: Policy, env: AbstractVectorEnv
) -> BehaviorStats:
    """Sum the behavior statistics of one rollout.

    Args:
        rollout: One segment of the evaluation episodes.
        step_mask: The steps to count.
        policy: The policy that produced `rollout`.
        env: The environment that produced `rollout`.
    """

    def sum_over_envs(values: Array) -> Array:
        return jnp.einsum("te,te...->t...", step_mask.astype(float), values.astype(float))

    active_mask = rollout.view.present & step_mask[..., None]
    by_step = StepSums(
        active_count=sum_over_envs(active_mask),
        range_stats=jax.tree.map(sum_over_envs, rollout.range_stats),
        metrics=jax.tree.map(sum_over_envs, rollout.step_stats.metrics),
        episode_count=sum_over_envs(step_mask),
    )
    message_counts = {name: sum_over_envs(counts).sum() for name, counts in rollout.message_counts.items()}
    event_heatmap = None if rollout.event_heatmap is None else sum_over_envs(rollout.event_heatmap).sum(0)
    pair_counts = hop_counts = None
    has_fixed_peers = rollout.view.neighbors is None
    if rollout.sent_masks and has_fixed_peers and env.graph.agent_count <= MAX_TABULATED_AGENTS:
        pair_counts, hop_counts = _count_messages(rollout, active_mask, policy, env)
    return BehaviorStats(by_step, TotalSums(message_counts, event_heatmap, pair_counts, hop_counts))


def _count_messages(
    rollout: Rollout, active_mask: Bool[Array, "time env agent"], policy: Policy, env: AbstractVectorEnv
) -> tuple[UsageCounts, UsageCounts | None]:
    """Count messages and active edges by agent pair, and by hop distance if the task has distances."""
    agent_count = env.graph.agent_count
    sender_index = np.arange(agent_count)[:, None]
    strided_states = jax.tree.map(lambda leaf: leaf[::HOP_COUNT_STRIDE], rollout.env_state)
    hops = jax.vmap(env.compute_hops)(strided_states)
    active_edges = env.graph.get_active_edges(active_mask)
    # Each exchange has its own neighbor table.
    sent_edges = [
        (exchange.channel.graph, sent_mask * active_mask[..., None])
        for exchange, sent_mask in zip(policy.exchanges, rollout.sent_masks, strict=True)
    ]

    def count_by_pair(graph: Graph, edge_mask: Array) -> Array:
        counts = jnp.zeros((agent_count, agent_count))
        return counts.at[sender_index, graph.peer].add(edge_mask.sum((0, 1)))

    def count_by_hops(graph: Graph, edge_mask: Array) -> Array:
        assert hops is not None
        bin_index = hops[..., sender_index, graph.peer].ravel() - 1
        weights = edge_mask[::HOP_COUNT_STRIDE].ravel().astype(float)
        return jnp.bincount(bin_index, weights, length=env.max_hops)

    def count_usage(count_edges: Callable[[Graph, Array], Array]) -> UsageCounts:
        sent_counts = jnp.stack([count_edges(graph, edge_mask) for graph, edge_mask in sent_edges])
        return UsageCounts(sent_counts.sum(0), count_edges(env.graph, active_edges))

    has_distances = hops is not None and bool(env.max_hops)
    return count_usage(count_by_pair), count_usage(count_by_hops) if has_distances else None


def summarize_behavior(
    stats: BehaviorStats, episode_stats: EpisodeStats, env: AbstractVectorEnv
) -> BehaviorSummary:
    """Turn the sums of an evaluation into means.

    Args:
        stats: The sums over all episodes.
        episode_stats: One entry per episode.
        env: The environment that was evaluated in.
    """
    by_step, totals = stats.by_step, stats.totals
    time_bins = np.array_split(np.arange(env.horizon), min(TIME_BIN_COUNT, env.horizon))

    def compute_bin_means(sums: Array, counts: Array) -> np.ndarray:
        bin_sums = np.array([sums[steps].sum(0) for steps in time_bins])
        bin_counts = np.array([counts[steps].sum(0) for steps in time_bins])
        return divide_or_nan(bin_sums, bin_counts)

    metric_by_step = metric_quantiles = event_heatmap = range_by_step = None
    if env.primary_metric:
        metric_by_step = compute_bin_means(by_step.metrics[env.primary_metric], by_step.episode_count)
        episode_means = episode_stats.metrics[env.primary_metric] / episode_stats.steps
        metric_quantiles = np.quantile(episode_means, np.linspace(0, 1, QUANTILE_COUNT))
    if totals.event_heatmap is not None:
        event_heatmap = np.asarray(totals.event_heatmap) / len(episode_stats.steps)
    if by_step.range_stats and env.graph.agent_count <= MAX_TABULATED_AGENTS:
        range_by_step = compute_bin_means(by_step.range_stats["range"], by_step.active_count)
    return BehaviorSummary(
        steps=np.array([steps.mean() + 1 for steps in time_bins]),
        primary_metric=env.primary_metric,
        primary_metric_by_step=metric_by_step,
        primary_metric_quantiles=metric_quantiles,
        event_heatmap=event_heatmap,
        usage_by_pair=None if totals.pair_counts is None else totals.pair_counts.compute_usage(),
        usage_by_hops=None if totals.hop_counts is None else totals.hop_counts.compute_usage(),
        range_by_step=range_by_step,
    )
