"""Measuring a run's policy under a config, and the labeled forms in which results are saved and returned.

matplotlib is slow to import, so plots are imported only where they are drawn.
"""

from collections.abc import Mapping

from reticent.agents.policy import Policy
from reticent.analysis.audit import Audit
from reticent.analysis.audit_summary import format_findings
from reticent.analysis.evaluation import EvaluationResult
from reticent.analysis.frontier import Frontier, measure_frontier
from reticent.analysis.summary import EvaluationSummary, is_within_budget
from reticent.config.inputs import shorten_paths
from reticent.config.run import RunConfig
from reticent.files import write_atomic, write_json
from reticent.learning.sharding import RngStream
from reticent.runs.directory import RunDirectory
from reticent.runs.experiment import Experiment
from reticent.runs.status import RunStatus


def get_numeric_budget(config: RunConfig) -> float | None:
    """Return the budget of `config`, in which `Run.resolve_budget` has replaced a name by a number."""
    budget = config.budget
    assert not isinstance(budget, str)
    return budget


def apply_budget(policy: Policy, config: RunConfig) -> Policy:
    """Return `policy` conditioned on the numeric budget of `config`, if its method allows that."""
    budget = get_numeric_budget(config)
    if budget is None or not config.method_spec.budget_adjustable:
        return policy
    return policy.with_budget(budget)


def evaluate_policy(experiment: Experiment, policy: Policy, config: RunConfig) -> EvaluationResult:
    """Roll out `policy` in `experiment`, with the evaluation settings and the seed of `config`."""
    evaluator = experiment.get_evaluator(config, config.evaluation.episodes, RngStream.EVALUATION)
    return evaluator(policy, config.training.seed)


def measure_policy_frontier(
    experiment: Experiment,
    policy: Policy,
    config: RunConfig,
    is_improving: bool,
    episode_count: int | None = None,
    enforce_budgets: bool = False,
) -> Frontier:
    """Measure the frontier of a budget-conditioned policy.

    Args:
        experiment: Provides the environment.
        policy: The policy, at any budget.
        config: Gives the seed and the action selection.
        is_improving: The result of `Run.is_improving`.
        episode_count: Episodes per budget. By default, `experiment.default_episode_count`.
        enforce_budgets: As in `measure_frontier`.
    """
    episode_count = episode_count or experiment.default_episode_count
    evaluator = experiment.get_evaluator(config, episode_count, RngStream.FRONTIER)
    return measure_frontier(evaluator, policy, config.training.seed, is_improving, enforce_budgets)


def get_run_labels(config: RunConfig, status: RunStatus) -> dict[str, object]:
    """Return the entries with which every result starts: the run of `config`, and its `status`."""
    labels = shorten_paths({"task": config.task, "method": config.method, "seed": config.training.seed})
    return labels | config.task_settings.get_result_labels() | status.to_dict()


def format_plot_title(config: RunConfig, status: RunStatus) -> str:
    """Return the method, the task, its variant if any, the seed of `config`, and the caption of `status`."""
    parts = config.title, config.task_settings.get_variant_label(), f"seed {config.training.seed}"
    return ", ".join(part for part in (*parts, status.format_caption()) if part)


def flatten_evaluation(summary: EvaluationSummary, config: RunConfig, status: RunStatus) -> dict[str, object]:
    """Return `summary` as a flat dictionary, with the labels and the numeric budget of `config`."""
    values = get_run_labels(config, status) | summary.to_dict()
    budget = get_numeric_budget(config)
    if budget is not None:
        values |= {"budget": budget, "budget_kept": is_within_budget(summary, budget)}
    return values


def save_frontier(
    frontier: Frontier,
    directory: RunDirectory,
    config: RunConfig,
    status: RunStatus,
    overrides: Mapping[str, object],
) -> dict[str, object]:
    """Write a frontier as JSON and PNG, and return the JSON's content with the paths.

    Args:
        frontier: The frontier to save.
        directory: The run's directory.
        config: The config under which it was measured.
        status: The status of the measured policy.
        overrides: The settings of `config` that the user set, for the file names.
    """
    from reticent.plots.frontier import plot_frontier

    plot_path = directory.get_output_path("frontier", ".png", overrides)
    write_atomic(plot_path, plot_frontier(frontier, format_plot_title(config, status)))
    values = get_run_labels(config, status) | frontier.to_dict()
    write_json(directory.get_output_path("frontier", ".json", overrides), values)
    return values | {"path": str(directory.path), "plot": str(plot_path)}


def save_audit(
    audit: Audit,
    directory: RunDirectory,
    config: RunConfig,
    status: RunStatus,
    overrides: Mapping[str, object],
) -> dict[str, object]:
    """Write an audit as JSON, and as PNG if messages were sent. Return the JSON's content with the paths.

    Args:
        audit: The audit to save.
        directory: The run's directory.
        config: The config under which it was run.
        status: The status of the audited policy.
        overrides: The settings of `config` that the user set, for the file names.
    """
    from reticent.plots.audit import plot_audit

    values = get_run_labels(config, status) | audit.to_dict()
    if config.budget is not None:
        values["budget"] = config.budget
    values["findings"] = format_findings(audit, has_budget=config.budget is not None)
    write_json(directory.get_output_path("audit", ".json", overrides), values)
    if audit.interventions is not None:
        plot_path = directory.get_output_path("audit", ".png", overrides)
        write_atomic(plot_path, plot_audit(audit, format_plot_title(config, status)))
        values["plot"] = str(plot_path)
    return values | {"path": str(directory.path)}
