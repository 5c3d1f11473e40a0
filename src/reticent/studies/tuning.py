"""A hyperparameter search with Optuna, on a study's workers, and its confirmation on fresh seeds."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import optuna
import tomli_w
from optuna.distributions import FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from reticent.config.fields import SettingValues
from reticent.config.inputs import InputHashes, hash_inputs, shorten_paths
from reticent.config.run import RunConfig
from reticent.config.training import MAX_INT32
from reticent.console import ProgressConsole
from reticent.errors import ReticentError, UsageError, wrap_write_errors
from reticent.estimates import get_objective_name
from reticent.files import lock_directory, require_empty_directory, write_atomic
from reticent.objects import is_object_reference
from reticent.reports.collection import StudyDirectory
from reticent.studies.plan import PlannedGroup, StudyPlan, hash_settings
from reticent.studies.runner import create_workers, execute_study
from reticent.studies.trials import TrialRunner

SEARCH_SPACE = {
    "learning_rate": FloatDistribution(3e-4, 3e-2, log=True),
    "entropy": FloatDistribution(1e-3, 1.0, log=True),
    "discount": FloatDistribution(0.5, 0.997),
    "gae_lambda": FloatDistribution(0.3, 0.98),
}
"""None of these changes the compiled program, so all trials share one compilation."""
RANDOM_TRIAL_COUNT = 6
UNPRUNED_TRIAL_COUNT = 4
CONFIRMATION_SEED_COUNT = 3
JOURNAL_FILE = "trials.jsonl"


@dataclasses.dataclass(frozen=True)
class TuningPlan:
    """What to search.

    Attributes:
        start: The config of the first trial. Every trial has its seed and its other settings.
        default: `start` with the default value of each searched setting.
        fixed_names: The settings that are not searched.
        input_hashes: The hashes of the task's and the method's files.
        trial_count: The number of trials at which the search ends, including those of earlier calls.
        time_limit: The seconds after which this call's search ends.
    """

    start: RunConfig
    default: RunConfig
    fixed_names: frozenset[str]
    input_hashes: InputHashes
    trial_count: int
    time_limit: float

    @staticmethod
    def create(
        start: RunConfig,
        values: SettingValues,
        fixed_names: frozenset[str],
        trial_count: int,
        time_limit: float,
    ) -> "TuningPlan":
        """Plan a search from `start`, which the user's `values` resolve to. Every run has a fixed length."""
        start_values = start.to_dict() | {"max_steps": 0}
        unsearched = {name: values[name] for name in values.keys() - (SEARCH_SPACE.keys() - fixed_names)}
        default = RunConfig.resolve(
            unsearched | {"task": start.task, "steps": start.training.steps, "max_steps": 0}
        )
        start = RunConfig.resolve(start_values, saved=True)
        return TuningPlan(start, default, fixed_names, hash_inputs(start_values), trial_count, time_limit)

    def get_search_space(self) -> dict[str, FloatDistribution]:
        """Return the distribution of each searched setting. An entropy of "auto" needs no search."""
        values = self.start.to_dict()
        return {
            name: distribution
            for name, distribution in SEARCH_SPACE.items()
            if name not in self.fixed_names and values[name] != "auto"
        }


def execute_tuning(
    plan: TuningPlan, path: Path, ray_address: str | None, max_workers: int | None, show_progress: bool
) -> dict[str, Any]:
    """Search, write the best config, confirm it, and return the result of `reticent.tune`.

    Args:
        plan: The search.
        path: The output directory: new, empty, or that of an earlier call.
        ray_address: The Ray cluster to train on, or None to train on this machine.
        max_workers: The maximum worker count. None means one per GPU, or else one per core.
        show_progress: Whether to print each trial on stderr.
    """
    start_time = time.perf_counter()
    if not plan.get_search_space():
        raise UsageError(f"Nothing is left to search: {', '.join(SEARCH_SPACE)} are all fixed.")
    if not (path / JOURNAL_FILE).exists():
        require_empty_directory(path)
    with create_workers(path / "trials", ray_address, max_workers) as (workers, _):
        with wrap_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
        with lock_directory(path):
            study = _open_study(plan, path)
            runner = TrialRunner(
                study, plan.start, plan.input_hashes, path / "trials", ProgressConsole(show_progress)
            )
            runner.run_trials(workers, plan.get_search_space(), plan.trial_count, plan.time_limit)
    states = [trial.state for trial in study.trials]
    if TrialState.COMPLETE not in states:
        if runner.last_error:
            raise ReticentError(f"No trial has finished. The last one failed: {runner.last_error}")
        raise UsageError(
            f"No trial finished within time_limit={plan.time_limit:g} s. Run the same command to go on, "
            "with a higher --time-limit."
        )
    best = study.best_trial
    tuned = RunConfig.resolve(plan.start.to_dict() | best.params, saved=True)
    write_atomic(path / "config.toml", tomli_w.dumps(_select_portable_settings(tuned)).encode())
    report = execute_study(
        _plan_confirmation(plan, tuned),
        StudyDirectory(path / "confirmation"),
        ray_address,
        max_workers,
        False,
        show_progress,
    )
    scores = {row["method"]: row[get_objective_name(row)] for row in report["rows"]}
    return report | {
        "path": str(path),
        "config": str(path / "config.toml"),
        "best_settings": {name: tuned.to_dict()[name] for name in plan.get_search_space()},
        "trials": {
            state.name.lower(): states.count(state) for state in (TrialState.COMPLETE, TrialState.PRUNED)
        },
        "scores": scores,
        "wall_seconds": time.perf_counter() - start_time,
    }


def _open_study(plan: TuningPlan, path: Path) -> optuna.Study:
    """Open or create the search in `path`, and queue the trials that an earlier call left unfinished."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    journal_path = str(path / JOURNAL_FILE)
    Path(f"{journal_path}.lock").unlink(missing_ok=True)  # A killed process leaves it.
    backend = JournalFileBackend(journal_path, JournalFileOpenLock(journal_path))
    study = optuna.create_study(
        storage=optuna.storages.JournalStorage(backend),
        pruner=optuna.pruners.MedianPruner(UNPRUNED_TRIAL_COUNT),
        study_name="tuning",
        direction="maximize",
        load_if_exists=True,
    )
    sampler_seed = (plan.start.training.seed + len(study.trials)) % MAX_INT32
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=sampler_seed)
    identity = shorten_paths(plan.start.to_dict()) | {
        "inputs": plan.input_hashes,
        "searched": list(plan.get_search_space()),
    }
    identity = json.loads(json.dumps(identity))
    stored = study.user_attrs.get("settings", identity)
    for name in sorted(identity.keys() & stored.keys()):
        if identity[name] != stored[name]:
            raise UsageError(
                f"{path} is a search with {name} = {stored[name]!r}, not {identity[name]!r}. "
                "Choose another --out."
            )
    if "settings" not in study.user_attrs:
        study.set_user_attr("settings", identity)
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        if trial.params:
            study.enqueue_trial(trial.params)
        study.tell(trial.number, state=TrialState.FAIL)
    return study


def _select_portable_settings(config: RunConfig) -> SettingValues:
    """Return the settings of `config`, without a task that only this process can construct."""
    values = config.to_dict()
    return {
        name: value
        for name, value in values.items()
        if not (name == "task" and is_object_reference(config.task))
    }


def _plan_confirmation(plan: TuningPlan, tuned: RunConfig) -> StudyPlan:
    """Return a study of the `tuned` config and the default one, on seeds that no trial had."""
    groups = []
    for name, config in ("tuned", tuned), ("default", plan.default):
        settings = config.without_seed().to_dict()
        digest = hash_settings(shorten_paths(settings), settings)
        seeds = [
            (plan.start.training.seed + 1 + index) % MAX_INT32 for index in range(CONFIRMATION_SEED_COUNT)
        ]
        runs = {
            f"{name}-{digest}-{seed}": RunConfig.resolve(settings | {"seed": seed}, saved=True)
            for seed in seeds
        }
        groups.append(PlannedGroup(name, frozenset(settings), plan.input_hashes, runs))
    return StudyPlan(f"The tuned settings of {plan.start.title}, on fresh seeds", groups)
