"""`Run`, the public handle of a saved run."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from reticent.agents.policy import Policy
from reticent.analysis.audit import run_audit
from reticent.analysis.calibration import recalibrate_offsets
from reticent.analysis.conclusion import is_curve_rising
from reticent.analysis.evaluation import Evaluator
from reticent.analysis.frontier import Frontier
from reticent.analysis.summary import summarize_episodes
from reticent.config.channel import ChannelSettings
from reticent.config.declarations import TASK_VARIANT_SETTINGS
from reticent.config.fields import SettingValues
from reticent.config.inputs import shorten_paths
from reticent.config.run import RunConfig
from reticent.deployment.agent import ExportedAgent
from reticent.errors import UsageError
from reticent.estimates import get_objective_name
from reticent.files import read_json
from reticent.learning.sharding import RngStream
from reticent.runs import results
from reticent.runs.checkpoint import ArrayMismatchError, Checkpoint
from reticent.runs.directory import RunDirectory
from reticent.runs.experiment import Experiment
from reticent.runs.status import RunStatus

DEFAULT_TRAJECTORY_EPISODES = 16
PERFECT_CHANNEL = {"loss": 0.0, "burst": 1.0, "delay": 0, "jitter": 0}
"""The channel settings of an exported agent. The real network has its own loss and delay."""


@dataclass(frozen=True)
class Snapshot:
    """A run's `checkpoint` and its `status`. One result uses one snapshot, even while training goes on."""

    checkpoint: Checkpoint
    status: RunStatus


class Run:
    """A saved run, from `reticent.train`, `reticent.resume` or `reticent.load`.

    It never changes the run. Only `frontier` and `audit` write files, which hold their own results.

    Args:
        directory: The run's directory.
        config: The run's settings.
        experiment: The experiment of `config`, if it has been built already.
        allow_changed_inputs: Whether to measure on files that have changed since training.
    """

    def __init__(
        self,
        directory: RunDirectory,
        config: RunConfig,
        experiment: Experiment | None = None,
        allow_changed_inputs: bool = False,
    ) -> None:
        self.directory = directory
        self.config = config
        self._allow_changed_inputs = allow_changed_inputs
        self._unsaved_frontiers: dict[RunStatus, Frontier] = {}
        self._recalibrated_policies: dict[tuple[RunStatus, ChannelSettings], Policy] = {}
        self._final_policy: Policy | None = None
        if experiment is not None:
            self.experiment = experiment

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, task={self.config.task!r}, method={self.config.method!r})"

    def _repr_png_(self) -> bytes | None:
        """Show the frontier in a notebook, or else the learning curves, once the run has finished."""
        paths = self.directory.get_frontier_path(".png"), self.directory.curves
        return next((path.read_bytes() for path in paths if path.exists()), None)

    @property
    def path(self) -> Path:
        """The run's directory."""
        return self.directory.path

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`: the final evaluation and the timings."""
        if not self.directory.summary.exists():
            raise UsageError(f"{self.path} has not finished. Resume with: {self.directory.resume_command}")
        summary = read_json(self.directory.summary)
        return RunStatus(summary["steps"], summary["steps"], finished=True).to_dict() | summary

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """The columns of `metrics.csv` by name, with NaN for an empty cell."""
        return {name: np.array(column) for name, column in self.directory.read_metrics().items()}

    @property
    def saved_frontier(self) -> dict[str, Any]:
        """The content of `frontier.json`. If that is absent or outdated, it is measured and has no "plot"."""
        return self._get_frontier(self.read_snapshot()) | {"path": str(self.path)}

    @functools.cached_property
    def experiment(self) -> Experiment:
        """The run's environment and recipe. They are built on first use."""
        if not self._allow_changed_inputs:
            self.directory.require_unchanged_inputs(self.config)
        return Experiment(self.config)

    @property
    def policy(self) -> Policy:
        """The latest checkpoint's policy. A budget-conditioned one is set to the run's default budget."""
        if self._final_policy is not None:
            return self._final_policy
        snapshot = self.read_snapshot()
        _, policy = self.load_policy(self.config, snapshot)
        if snapshot.status.finished:
            self._final_policy = policy
        return policy

    def evaluate(self, **settings: object) -> dict[str, Any]:
        """Return the metrics of fresh episodes, with 95% intervals.

        Args:
            **settings: `episodes`, `actions`, `seed`, `budget`, the channel settings, and `agents`, `args` or
                `graph` for another variant of the task.
        """
        config = self.config.for_final_evaluation(settings)
        snapshot = self.read_snapshot()
        config = self.resolve_budget(config, snapshot)
        with self.experiment:
            experiment, policy = self.load_policy(config, snapshot)
            result = results.evaluate_policy(experiment, policy, config)
        summary = summarize_episodes(result, experiment.env)
        variant = {name: config.to_dict()[name] for name in TASK_VARIANT_SETTINGS if name in settings}
        labels = {"path": str(self.path)} | ({"task_variant": variant} if variant else {})
        return results.flatten_evaluation(summary, config, snapshot.status) | labels

    def collect_trajectories(
        self, episodes: int = DEFAULT_TRAJECTORY_EPISODES, **settings: object
    ) -> dict[str, np.ndarray]:
        """Return the steps of the episodes that `evaluate` plays, as arrays indexed by [episode, step].

        `docs/guides/workflow.md` lists the arrays.

        Args:
            episodes: The number of episodes.
            **settings: The others of `evaluate`.
        """
        config = self.config.for_final_evaluation({"episodes": episodes, **settings})
        with self.experiment:
            experiment, policy = self.load_policy(config, self.read_snapshot())
            evaluator = experiment.get_evaluator(config, config.evaluation.episodes, RngStream.EVALUATION)
            return evaluator.collect_trajectories(policy, config.training.seed)

    def frontier(self, **settings: object) -> dict[str, Any]:
        """Measure reward against communication cost over all budgets, and save it as JSON and PNG.

        Args:
            **settings: Those of `evaluate`, except `budget`.
        """
        config = self.config.for_frontier(settings)
        episode_count = config.evaluation.episodes if "episodes" in settings else None
        snapshot = self.read_snapshot()
        frontier = self._measure_frontier(config, snapshot, episode_count)
        return results.save_frontier(
            frontier, self.directory, config, snapshot.status, self._get_output_labels(config, settings)
        )

    def audit(self, **settings: object) -> dict[str, Any]:
        """Measure the effect of muting, shuffling, rerouting, dropping and delaying messages, and save it.

        Args:
            **settings: Those of `evaluate`, except `loss` and `delay`.
        """
        config = self.config.for_audit(settings)
        snapshot = self.read_snapshot()
        config = self.resolve_budget(config, snapshot)
        episode_count = config.evaluation.episodes
        if "episodes" not in settings:
            episode_count = min(episode_count, 2 * self.experiment.default_episode_count)

        @functools.cache
        def get_evaluator_and_policy(delay: int) -> tuple[Evaluator, Policy]:
            experiment, policy = self.load_policy(_override_channel(config, {"delay": delay}), snapshot)
            return experiment.get_evaluator(config, episode_count, RngStream.AUDIT), policy

        with self.experiment:
            channel = config.channel
            audit = run_audit(get_evaluator_and_policy, channel.loss, channel.delay, config.training.seed)
        return results.save_audit(
            audit, self.directory, config, snapshot.status, self._get_output_labels(config, settings)
        )

    def agent(self, index: int = 0) -> ExportedAgent:
        """Return the policy of agent `index` on its own, with the same calls as its ONNX export."""
        config = _override_channel(self.config, PERFECT_CHANNEL)
        names = shorten_paths(config.to_dict())
        snapshot = self.read_snapshot()
        with self.experiment:
            experiment, policy = self.load_policy(config, snapshot)
            agent = ExportedAgent(
                policy,
                experiment.build_shared_policy(),
                experiment.env,
                index,
                task=str(names["task"]),
                method=str(names["method"]),
                budget_adjustable=config.method_spec.budget_adjustable,
            )
        agent.manifest |= snapshot.status.to_dict()
        return agent

    def read_snapshot(self) -> Snapshot:
        """Read the latest checkpoint."""
        has_summary = self.directory.summary.exists()  # Checked first, because it is written last.
        checkpoint = Checkpoint(self.directory.checkpoint)
        training = self.config.training
        checkpoint.validate_seed(self.read_training_seed())
        trained_steps = checkpoint.update_count * training.batch_size
        total_steps = checkpoint.get_total_updates(training) * training.batch_size
        finished = has_summary and trained_steps >= total_steps
        return Snapshot(checkpoint, RunStatus(trained_steps, total_steps, finished, self._changed_inputs))

    def read_training_seed(self) -> int:
        """Return the seed of the training streams: `seed`, unless the run starts from another."""
        return self.directory.read_input_history().derive_training_seed(self.config.training.seed)

    def load_policy(self, config: RunConfig, snapshot: Snapshot) -> tuple[Experiment, Policy]:
        """Return the experiment and the policy of `snapshot`, for a `config` from `for_evaluation`."""
        experiment = self.experiment.with_config(config)
        policy = self._load_parameters(experiment, snapshot)
        return experiment, results.apply_budget(policy, self.resolve_budget(config, snapshot))

    def resolve_budget(self, config: RunConfig, snapshot: Snapshot) -> RunConfig:
        """Return `config` with a budget of "auto" or "knee" replaced by its value for `snapshot`."""
        if not isinstance(config.budget, str):
            return config
        key = "knee" if config.budget == "knee" else "default_budget"
        if config.channel.channel == self.config.channel.channel:
            frontier = self._get_frontier(snapshot, required_key=key)
        else:  # The saved frontier's budgets are in another unit.
            frontier = self._measure_frontier(config, snapshot).to_dict()
        return config.for_evaluation({"budget": frontier[key]["budget"] if key == "knee" else frontier[key]})

    def is_improving(self, status: RunStatus) -> bool:
        """Return whether the policy with `status` is unfinished, or ended while its return was rising."""
        training = self.config.training
        if status.trained_steps < status.total_steps:
            return True
        if training.max_steps and status.total_steps < training.max_update_count * training.batch_size:
            return False
        curves = self.metrics
        return is_curve_rising(curves[get_objective_name(curves)])

    @functools.cached_property
    def _changed_inputs(self) -> tuple[str, ...]:
        return tuple(self.directory.list_changed_inputs(self.config)) if self._allow_changed_inputs else ()

    def _get_output_labels(self, config: RunConfig, names: Iterable[str]) -> SettingValues:
        """Return the labels in an output's file name: the settings `names`, and the changed inputs."""
        values = config.to_dict()
        return {name: values[name] for name in names} | dict.fromkeys(self._changed_inputs, "changed")

    def _get_frontier(self, snapshot: Snapshot, required_key: str = "knee") -> dict[str, Any]:
        """Return the saved frontier of the policy of `snapshot`, or else measure it in memory, once."""
        status = snapshot.status
        frontier = self.directory.read_frontier(status.trained_steps)
        if frontier and required_key in frontier:
            saved_status = dataclasses.replace(status, changed_inputs=())
            return frontier | saved_status.to_dict() | {"plot": str(self.directory.get_frontier_path(".png"))}
        if status not in self._unsaved_frontiers:
            self._unsaved_frontiers[status] = self._measure_frontier(self.config.for_frontier({}), snapshot)
        return results.get_run_labels(self.config, status) | self._unsaved_frontiers[status].to_dict()

    def _measure_frontier(
        self, config: RunConfig, snapshot: Snapshot, episode_count: int | None = None
    ) -> Frontier:
        with self.experiment:
            experiment = self.experiment.with_config(config)
            policy = self._load_parameters(experiment, snapshot)
            is_improving = self.is_improving(snapshot.status)
            return results.measure_policy_frontier(experiment, policy, config, is_improving, episode_count)

    def _load_parameters(self, experiment: Experiment, snapshot: Snapshot) -> Policy:
        """Return the policy of `experiment`, with the parameters of `snapshot`.

        On another medium than that of training, the gate is recalibrated to that medium's unit of cost.
        """
        config = experiment.config
        try:
            policy = jax.device_put(
                snapshot.checkpoint.load(experiment.recipe.networks.policy, "networks.policy.")
            )
        except ArrayMismatchError as error:
            if config.task_settings == self.config.task_settings:
                raise
            raise UsageError(
                f"The policy's weights do not fit this variant of the task: {error.mismatch}. "
                "Observations and actions must keep their sizes. For another team size, train with "
                "--no-identity and shared parameters."
            ) from None
        has_gates = config.method_spec.trains_all_budgets and policy.has_budget_gate
        if config.channel.channel == self.config.channel.channel or not has_gates:
            return policy
        if (key := (snapshot.status, config.channel)) not in self._recalibrated_policies:
            evaluator = experiment.get_evaluator(config, experiment.default_episode_count, RngStream.FRONTIER)
            self._recalibrated_policies[key] = recalibrate_offsets(
                evaluator, policy, self.config.training.seed
            )
        leaves = jax.tree.leaves(self._recalibrated_policies[key])
        return jax.tree.unflatten(jax.tree.structure(policy), leaves)


def _override_channel(config: RunConfig, overrides: Mapping[str, object]) -> RunConfig:
    """Return `config` with the channel settings `overrides`, unless its method has no channel."""
    return config.for_evaluation(overrides) if config.method_spec.uses_channel else config
