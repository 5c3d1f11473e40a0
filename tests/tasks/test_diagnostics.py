"""The references of the diagnostic tasks, measured by scripted policies that read only their own inputs."""

import functools
import itertools
import runpy
from typing import NamedTuple

import jax
import numpy as np
import pytest
from fixtures.docs import ROOT
from pytest import approx

from reticent.config.diagnostics import DIAGNOSTICS, Reference
from reticent.config.run import RunConfig
from reticent.config.tasks import TASKS
from reticent.files import write_json
from reticent.tasks.base import apply_masks
from reticent.tasks.diagnostics.sensor import EAST, IDLE, WEST

EPISODE_COUNT = 3000
STANDARD_ERROR_COUNT = 4


class HoldingChannel:
    """A lossless channel with one exchange per step. Its arrays are `[episode, receiver, sender, ...]`."""

    def __init__(self, graph):
        agents = np.arange(graph.agent_count)
        self.link_mask = np.zeros((graph.agent_count, graph.agent_count), bool)
        self.link_mask[graph.peer, agents[:, None]] = graph.hops > 0
        self.received_mask = np.zeros((EPISODE_COUNT, *self.link_mask.shape), bool)
        self.held = np.zeros((*self.received_mask.shape, 2))
        self.has_message = self.received_mask.copy()
        self.active_link_mask = self.link_mask
        self.message_count = np.zeros(EPISODE_COUNT)
        self.link_count = np.zeros(EPISODE_COUNT)

    def start_step(self, active_mask):
        """Count the links between agents in `active_mask`, and clear the others."""
        self.active_link_mask = self.link_mask & active_mask[:, None] & active_mask[..., None]
        self.link_count += self.active_link_mask.sum((1, 2))
        self.has_message &= self.active_link_mask
        self.held *= self.active_link_mask[..., None]

    def exchange(self, send_mask, payload):
        """Deliver each sender's `payload`, `[episode, sender, 1 or 2]`, on the links in `send_mask`."""
        self.received_mask = np.broadcast_to(send_mask & self.active_link_mask, self.received_mask.shape)
        self.held = np.where(self.received_mask[..., None], payload[:, None], self.held)
        self.has_message |= self.received_mask
        self.message_count += self.received_mask.sum((1, 2))

    def send_changes(self, link_mask, payload):
        """Send on the links in `link_mask` whose last message, which the sender knows, is not `payload`."""
        is_current = self.has_message & (self.held == payload[:, None]).all(-1)
        self.exchange(link_mask & ~is_current, payload)

    def make_link_mask(self, receivers, senders):
        mask = np.zeros_like(self.link_mask)
        mask[receivers, senders] = True
        return mask


class Episodes(NamedTuple):
    """`score` and `usage` are `[episode]`, and the others `[step, episode, agent, ...]`."""

    score: np.ndarray
    usage: np.ndarray
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


@functools.cache
def compile_task(task_name):
    """Return the task, and one compiled function that resets it at step 0 and else steps it."""
    task = TASKS[task_name].import_builder()(TASKS[task_name].settings())

    def reset_or_step(is_reset, state, action, key_data):
        key = jax.random.wrap_key_data(key_data)
        next_state, outcome = task.step(state, action, key)
        next_state = jax.tree.map(functools.partial(jax.numpy.where, is_reset), task.reset(key), next_state)
        return next_state, apply_masks(task.observe(next_state), task.graph), outcome

    return task, jax.jit(jax.vmap(reset_or_step, (None, 0, 0, 0)))


def play_episodes(task_name, policy, seed=0):
    """Play `policy(step, observation, channel)`, which may exchange messages once, and returns actions."""
    task, reset_or_step = compile_task(task_name)
    metric = DIAGNOSTICS[task_name].reference.metric
    assert task.headline == metric
    keys = np.random.default_rng(seed).integers(2**32, size=(task.horizon + 1, EPISODE_COUNT, 2), dtype="u4")
    action = np.zeros((EPISODE_COUNT, task.graph.agent_count), np.int32)
    if TASKS[task_name].continuous:
        action = np.zeros((*action.shape, task.actions.size), np.float32)
    state_spec = jax.eval_shape(task.reset, jax.ShapeDtypeStruct((), jax.random.key(0).dtype))
    state = jax.tree.map(lambda leaf: np.zeros((EPISODE_COUNT, *leaf.shape), leaf.dtype), state_spec)
    state, view, _ = reset_or_step(True, state, action, keys[-1])

    channel = HoldingChannel(task.graph)
    running_mask = np.ones(EPISODE_COUNT, bool)
    metric_sum, transitions = np.zeros(EPISODE_COUNT), []
    for step in range(task.horizon):
        observation = np.asarray(view.observation)
        channel.start_step(np.asarray(view.present))
        action = np.broadcast_to(policy(step, observation, channel), action.shape).astype(action.dtype)
        state, view, outcome = jax.device_get(reset_or_step(False, state, action, keys[step]))
        transitions.append((observation, action, outcome.reward * running_mask[:, None]))
        metric_sum += outcome.measures[metric] * running_mask
        running_mask &= ~outcome.ended
    score = metric_sum if metric in task.verdicts else metric_sum / task.horizon
    usage = channel.message_count / channel.link_count
    return Episodes(score, usage, *map(np.stack, zip(*transitions, strict=True)))


def assert_mean(samples, expected):
    standard_error = samples.std() / np.sqrt(len(samples))
    assert samples.mean() == approx(expected, abs=STANDARD_ERROR_COUNT * standard_error + 1e-6)


def decode_one_hot(columns):
    return columns.argmax(-1)[..., None]


def play_ring_estimation(step, observation, channel):
    channel.exchange(observation[:, None, :, 2] == 1, observation[..., 1:2])
    agents = np.arange(4)
    return 2 * channel.held[:, agents, (agents - 1) % 4, 0] + channel.held[:, agents, (agents + 1) % 4, 0]


def play_hallway(step, observation, channel):
    """Stay in cell 1 until the eighth step. Action 1 moves toward the goal."""
    return (observation.argmax(-1) > 1) | (step == 7)


def play_sensor(step, observation, channel):
    channel.send_changes(channel.make_link_mask(0, 1), observation[..., 3:])
    is_present = np.column_stack([channel.held[:, 0, 1, 0], observation[:, 1:, 3]])
    return np.where(is_present, [IDLE, EAST, WEST], [EAST, WEST, IDLE])


def play_goal_recall(step, observation, channel):
    channel.exchange(observation.any(-1)[:, None], decode_one_hot(observation))
    return channel.held[:, :, 0, 0]


def play_line_relay(step, observation, channel):
    """Agent i forwards at step i. Only agent 0 observes a symbol, and the others hold one message."""
    symbol = decode_one_hot(observation[..., 4:]) + channel.held.sum(2)
    channel.exchange(np.eye(4, k=-1, dtype=bool) & (np.arange(4) == step), symbol)
    return channel.held[..., 0].sum(2)


def play_majority_bit(step, observation, channel):
    channel.send_changes(channel.make_link_mask(0, slice(1, None)), observation[..., 1:2])
    return channel.held[..., 0].sum(2) >= 4


def play_peer_lookup(step, observation, channel):
    query_mask = observation[..., 11:18] == 1
    if step % 2 == 0:
        channel.exchange(query_mask.mT, np.zeros((EPISODE_COUNT, 7, 1)))
    else:
        channel.exchange(channel.received_mask.mT, decode_one_hot(observation[..., 7:11]))
    return channel.held[..., 0].sum(2, where=query_mask)


def play_target_tracking(step, observation, channel):
    channel.exchange(observation[:, None, :, 3] == 1, observation[..., :2])
    return channel.held[:, :, 0]


def play_own_symbol(step, observation, channel):
    return observation.argmax(-1)


def play_scout_report(step, observation, channel):
    link_mask = channel.make_link_mask([2, 3, 3], [0, 0, 1])
    channel.exchange(link_mask & (observation[:, None, :, 0] == 1), decode_one_hot(observation[..., 1:]))
    row, column = channel.held[..., 0, 0], channel.held[..., 1, 0]
    return np.where(np.arange(4) == 3, 2 * row + column, row)


def play_agent_turnover(step, observation, channel):
    channel.send_changes(channel.make_link_mask(slice(None), 0), decode_one_hot(observation))
    return channel.held[:, :, 0, 0]


def play_scaled_parity(step, observation, channel):
    channel.send_changes(channel.make_link_mask([0, 1, 2, 3], [1, 0, 3, 2]), observation)
    return channel.held[..., 0].sum(2) != observation[..., 0]


def play_highest_bid(step, observation, channel):
    channel.exchange(step == 0, observation)
    return observation[..., 0] > channel.held[..., 0].max(2)


def play_rare_alarm(step, observation, channel):
    channel.exchange(observation[:, None, :, 0] == 1, observation)
    return channel.received_mask.any(2) | (observation[..., 0] == 1)


OPTIMAL_POLICIES = {
    "ring-estimation": play_ring_estimation,
    "hallway": play_hallway,
    "sensor": play_sensor,
    "goal-recall": play_goal_recall,
    "line-relay": play_line_relay,
    "majority-bit": play_majority_bit,
    "peer-lookup": play_peer_lookup,
    "target-tracking": play_target_tracking,
    "own-symbol": play_own_symbol,
    "scout-report": play_scout_report,
    "agent-turnover": play_agent_turnover,
    "scaled-parity": play_scaled_parity,
    "highest-bid": play_highest_bid,
    "rare-alarm": play_rare_alarm,
}


def play_randomly(task_name, seed):
    task, _ = compile_task(task_name)
    rng = np.random.default_rng([seed, 1])
    shape = EPISODE_COUNT, task.graph.agent_count
    return play_episodes(task_name, lambda *inputs: rng.integers(task.actions.size, size=shape), seed)


@pytest.mark.parametrize("task_name", DIAGNOSTICS)
def test_protocol_reaches_the_optimum_at_the_sufficient_usage(task_name):
    reference = DIAGNOSTICS[task_name].reference
    episodes = play_episodes(task_name, OPTIMAL_POLICIES[task_name])
    assert_mean(episodes.score, reference.optimum)
    assert_mean(episodes.usage, reference.sufficient_usage)
    assert episodes.usage.any() == reference.needs_messages


@pytest.mark.parametrize(
    ("task_name", "return_per_score"),
    [
        ("ring-estimation", 40 * 4),
        ("hallway", 10),
        ("sensor", 10),
        ("goal-recall", 20 * 3),
        ("line-relay", 20),
        ("majority-bit", 10),
        ("peer-lookup", 10 * 7),
        ("target-tracking", 20 * 3),
        ("own-symbol", 10 * 4),
        ("scout-report", 20 * 2),
        ("agent-turnover", 20 * 3),
        ("highest-bid", 10 * 4),
        ("rare-alarm", 20 * 5),
    ],
)
def test_team_return_is_proportional_to_the_score(task_name, return_per_score):
    episodes = play_episodes(task_name, lambda step, observation, channel: 1)
    np.testing.assert_allclose(episodes.rewards.sum((0, 2)), return_per_score * episodes.score, atol=1e-3)


@pytest.mark.parametrize(
    "task_name",
    [
        "ring-estimation",
        "goal-recall",
        "line-relay",
        "majority-bit",
        "peer-lookup",
        "own-symbol",
        "scout-report",
        "agent-turnover",
        "scaled-parity",
    ],
)
def test_fitted_silent_policy_reaches_the_best_silent_score(task_name):
    """An agent's reward depends on its own action only, so a greedy table finds any leak of the answer."""
    task, _ = compile_task(task_name)
    samples = play_randomly(task_name, seed=1)
    agents = np.arange(task.graph.agent_count)
    bit_weights = 2 ** np.arange(samples.observations.shape[-1])

    def encode_observation(observation):
        return (observation @ bit_weights).astype(int) * len(agents) + agents

    codes, rows = np.unique(encode_observation(samples.observations), return_inverse=True)
    reward_sums = np.zeros((len(codes), task.actions.size))
    np.add.at(reward_sums, (rows, samples.actions), samples.rewards)

    def play_greedily(step, observation, channel):
        return reward_sums.argmax(-1)[np.searchsorted(codes, encode_observation(observation))]

    assert_mean(play_episodes(task_name, play_greedily).score, DIAGNOSTICS[task_name].reference.best_silent)


def test_scaled_parity_rewards_are_scaled_and_shifted():
    episodes = play_episodes("scaled-parity", lambda *inputs: 1)
    np.testing.assert_allclose(episodes.rewards.mean((0, 2)), 1000 * episodes.score - 5000)


@pytest.mark.parametrize(
    ("task_name", "best_threshold"), [("highest-bid", 2 ** (-1 / 3)), ("rare-alarm", 0.5)]
)
def test_best_silent_policy_compares_its_observation_with_a_threshold(task_name, best_threshold):
    def play_threshold(threshold):
        return play_episodes(
            task_name, lambda step, observation, channel: observation[..., 0] > threshold
        ).score

    best_scores = play_threshold(best_threshold)
    assert_mean(best_scores, DIAGNOSTICS[task_name].reference.best_silent)
    assert all(play_threshold(threshold).mean() <= best_scores.mean() for threshold in (-1, 0.7, 0.9, 2))


def test_no_silent_sensor_policy_exceeds_the_best_silent_score():
    """Enumerate them all: sensor 0 has one action, and the others have one for each state."""
    _, reset_or_step = compile_task("sensor")
    states = np.repeat([False, True], EPISODE_COUNT // 2)
    joint_actions = np.resize(
        np.array(list(itertools.product(range(5), repeat=3)), np.int32), (len(states), 3)
    )
    _, _, outcome = reset_or_step(False, states, joint_actions, np.zeros((len(states), 2), np.uint32))
    scores = np.reshape(np.asarray(outcome.measures["score"]), (2, -1, 5, 25))[:, 0]
    assert scores.max(-1).mean(0).max() == DIAGNOSTICS["sensor"].reference.best_silent
    assert scores.max((1, 2)).mean() == DIAGNOSTICS["sensor"].reference.optimum
    observations = play_episodes("sensor", play_sensor).observations
    assert (observations[:, :, 0] == [1, 0, 0, 0]).all()


def test_silent_tracking_scores_zero_at_the_origin_and_less_elsewhere():
    episodes = play_episodes("target-tracking", lambda *inputs: 0.0)
    assert not episodes.observations[:, :, 1:].any()
    assert_mean(episodes.score, DIAGNOSTICS["target-tracking"].reference.best_silent)
    # The action is clipped to 1, which adds 1 to the mean squared error of 1/3.
    assert_mean(play_episodes("target-tracking", lambda *inputs: 5.0).score, -3)


def test_hallway_without_memory_succeeds_if_all_start_in_the_same_cell():
    episodes = play_episodes("hallway", lambda *inputs: 1)
    start_cells = episodes.observations[0].argmax(-1)
    assert (episodes.score == (np.ptp(start_cells, axis=-1) == 0)).all()
    assert_mean(episodes.score, 4 / (4 * 6 * 8))


def test_random_play_in_hallway_matches_the_first_passage_probabilities():
    first_passage = np.zeros((3, 20))
    for agent, length in enumerate((4, 6, 8)):
        transitions = sum(np.eye(length, k=offset) for offset in (-1, 0, 1)) / 3
        transitions[-1, -1] += 1 / 3
        distribution = np.full(length, 1 / length)
        for step in range(20):
            first_passage[agent, step] = distribution[0] / 3
            distribution = distribution @ transitions
    assert first_passage.prod(0).sum() == approx(DIAGNOSTICS["hallway"].reference.random_play, abs=5e-6)


def test_random_play_in_own_symbol_matches_the_reference():
    assert_mean(play_randomly("own-symbol", seed=0).score, DIAGNOSTICS["own-symbol"].reference.random_play)


@pytest.mark.parametrize("task_name", DIAGNOSTICS)
def test_defaults_are_those_of_a_custom_task(task_name):
    config = RunConfig.resolve({"task": task_name})
    custom_config = RunConfig.resolve({"task": "my_module:MyTask"})
    assert config.method == "dial"
    for group in ("method_settings", "channel", "training", "evaluation", "checkpointing"):
        assert getattr(config, group) == getattr(custom_config, group)


def test_gap_fraction_starts_at_random_play_if_no_messages_are_needed():
    assert Reference("score", 15, 12.5, 0.1).compute_gap_fraction(14.5) == approx(0.8)
    assert Reference("score", 1, 1, 0, random_play=0.25).compute_gap_fraction(0.85) == approx(0.8)


def test_manual_states_every_reference():
    page = (ROOT / "docs" / "tasks" / "diagnostics.md").read_text().partition("## Results")[0]
    for task_name, diagnostic in DIAGNOSTICS.items():
        reference = diagnostic.reference
        [row] = [line for line in page.splitlines() if line.startswith(f"| `{task_name}` |")]
        values = reference.best_silent, reference.optimum, reference.sufficient_usage
        assert row.endswith(f"| `{reference.metric}` | {' | '.join(f'{value:.3g}' for value in values)} |")


def test_benchmark_table_summarizes_the_seeds(tmp_path):
    def make_run(score, usage, learnt_interval, conclusion, steps):
        return {
            "steps": steps,
            "wall_seconds": steps / 100,
            "conclusion": conclusion,
            "full_budget": {"score": score},
            "default_budget": {"score": score - 0.5, "usage": usage},
            "learnt_links": [{"interval": learnt_interval}],
            "random_links": [{"interval": [13, 14]}],
        }

    runs = [
        make_run(15, 0.1, [12, 13.1], "communication_helps", 1000),
        make_run(14, 0.2, [12, 12.9], "inconclusive", 3000),
    ]
    write_json(tmp_path / "sensor.json", {"runs": runs})
    tables = runpy.run_path(str(ROOT / "benchmarks" / "diagnostics.py"))["format_tables"](tmp_path)
    assert tables["Tuning tasks"].splitlines()[2:] == [
        "| `sensor` | 2 | 0.800 (0.600) | 0.600 (0.400) | 0.150 (0.200) | 0.183 | 1 of 2 "
        "| 1 `communication_helps`, 1 `inconclusive` | 1,000 to 3,000 | 30 |"
    ]
