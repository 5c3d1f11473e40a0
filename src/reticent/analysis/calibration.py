"""Recalibrating a budget-conditioned gate after training, when its logit offsets lag behind its scores.

Usage rises with the gate's logit bias, logit(budget) + offset. Each round plays all budget levels in one
batch, fits that curve to all episodes so far, and moves each level's bias to where the curve equals it.
"""

import math

import equinox as eqx
import numpy as np
import scipy
from jaxtyping import Float

from reticent.agents.budget import EPSILON, AbstractBudgetConditioned, map_budget_modules
from reticent.agents.policy import Policy
from reticent.analysis.evaluation import Evaluator

ROUND_COUNT = 8
MAX_LOGIT_BIAS = 1000.0
"""The first round spreads the biases over this range, in both directions, and most densely near 0."""
BIN_WIDTH = 0.5
"""Episodes are pooled over this range of biases. The gates' noise makes usage smooth at that scale."""
SATURATED_USAGE = 1e-4
MIN_EPISODES_PER_LEVEL, MAX_EPISODES_PER_LEVEL = 64, 1024
TRAINING_STEP_FRACTION = 0.5
"""Within those limits, calibration plays this fraction of the steps of training."""

Samples = Float[np.ndarray, " episode"]


def recalibrate_offsets(evaluator: Evaluator, policy: Policy, seed: int, trained_steps: int = 0) -> Policy:
    """Solve for the logit offset at which each budget level's measured usage equals it. Idempotent.

    A level that no offset reaches, as under a `cap`, keeps its offset.

    Args:
        evaluator: Measures the usage.
        policy: A policy whose first exchange has a budget-conditioned gate.
        seed: The run's seed. The episodes differ from those of any other evaluation with it.
        trained_steps: The length of the run. A longer one is calibrated on more episodes.
    """
    gate = policy.exchanges[0].router
    assert isinstance(gate, AbstractBudgetConditioned)
    levels = gate.levels[1:-1]  # At the levels 0 and 1, the offset has no effect.
    level_logits = scipy.special.logit(levels)
    batches_per_round = _choose_batches_per_round(evaluator, len(levels), trained_steps)
    biases = np.sinh(math.asinh(MAX_LOGIT_BIAS) * np.linspace(-1, 1, len(levels)))
    samples: list[np.ndarray] = []
    for batch_index in range(ROUND_COUNT * batches_per_round):
        level_index = (batch_index * evaluator.episode_count + np.arange(evaluator.episode_count)) % len(
            levels
        )
        candidate = _replace_offsets(policy, biases - level_logits)
        # No run has a negative seed, so the frontier is not measured on these episodes.
        result = evaluator(candidate, ~(seed ^ batch_index), budget_fractions=levels[level_index])
        message_counts, edge_counts = (
            result.episode_stats.transmission_count,
            result.episode_stats.opportunity_count,
        )
        samples.append(
            np.array([biases[level_index], np.divide(message_counts, policy.full_cost), edge_counts])
        )
        if (batch_index + 1) % batches_per_round == 0:
            biases, is_reached = solve_biases(levels, *np.hstack(samples))
    return _replace_offsets(
        policy, np.where(is_reached, biases - level_logits, np.asarray(gate.logit_offsets)[1:-1])
    )


def solve_biases(
    levels: np.ndarray, biases: Samples, message_counts: Samples, edge_counts: Samples
) -> tuple[np.ndarray, np.ndarray]:
    """Invert a centered isotonic regression of usage on the bias (Oron and Flournoy 2017).

    Args:
        levels: The usages to solve for.
        biases: The logit bias of each episode.
        message_counts: The numerator of its usage.
        edge_counts: The denominator.

    Returns:
        The bias for each of `levels`, and whether the fitted usage reaches that level.
    """
    _, bin_index = np.unique(np.round(biases / BIN_WIDTH), return_inverse=True)
    edge_counts = edge_counts + EPSILON  # An episode may have no active edge.
    weights = np.bincount(bin_index, edge_counts)
    bin_biases = np.bincount(bin_index, edge_counts * biases) / weights
    fit = scipy.optimize.isotonic_regression(
        np.bincount(bin_index, message_counts) / weights, weights=weights
    )
    block_starts = fit.blocks[:-1]
    centers = np.add.reduceat(weights * bin_biases, block_starts) / fit.weights
    # A wide block is a plateau. A solution lies beyond one of its ends, and not near its center.
    low_ends = np.minimum(centers, bin_biases[block_starts] + BIN_WIDTH)
    high_ends = np.maximum(centers, bin_biases[fit.blocks[1:] - 1] - BIN_WIDTH)
    block_logits = scipy.special.logit(fit.x[block_starts].clip(SATURATED_USAGE, 1 - SATURATED_USAGE))
    knots = block_logits.repeat(2), np.column_stack([low_ends, high_ends]).ravel()
    return np.interp(scipy.special.logit(levels), *knots), levels <= fit.x[-1]


def _choose_batches_per_round(evaluator: Evaluator, level_count: int, trained_steps: int) -> int:
    episodes_per_level = TRAINING_STEP_FRACTION * trained_steps / (evaluator.env.horizon * level_count)
    episodes_per_level = min(max(episodes_per_level, MIN_EPISODES_PER_LEVEL), MAX_EPISODES_PER_LEVEL)
    return math.ceil(episodes_per_level * level_count / (ROUND_COUNT * evaluator.episode_count))


def _replace_offsets(policy: Policy, inner_offsets: np.ndarray) -> Policy:
    offsets = np.pad(inner_offsets, 1, mode="edge").astype(np.float32)
    return map_budget_modules(
        lambda module: eqx.tree_at(lambda node: node.logit_offsets, module, offsets), policy
    )
