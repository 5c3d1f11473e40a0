"""The commands of the CLI: each one's flags, API function and printer."""

from collections.abc import Callable
from dataclasses import dataclass

from reticent import api
from reticent.cli import tables
from reticent.cli.flags import Flag, make_setting_flags, parse_number_or_string
from reticent.config import declarations
from reticent.config.methods import DEFAULT_LINK_METHOD, DEFAULT_NETWORK_METHOD, METHODS
from reticent.config.tasks import TASKS
from reticent.studies.plan import BUILT_IN_STUDIES

CUSTOM_TASK_FORMS = "FILE.py:CLASS, MODULE:CLASS, pettingzoo:MODULE or jaxmarl:NAME"
RUN_DEFAULT = "that of the run"
RUN_FLAG = Flag("path", "A run directory.", "DIR", positional=True)
TRUST_FLAG = Flag(
    "trust_code", "Execute a stored run's custom task or method, which you have not trained with."
)
MEASUREMENT_FLAGS = [
    RUN_FLAG,
    TRUST_FLAG,
    Flag(
        "allow_changed_inputs", "Measure on task, method or scenario files that have changed since training."
    ),
]
TASK_FLAG = Flag("task", f"One of: {', '.join(TASKS)}; or {CUSTOM_TASK_FORMS}.", "TASK", positional=True)
TRAIN_FLAGS = [
    TASK_FLAG,
    Flag(
        "method",
        f"One of: {', '.join(METHODS)}; or FILE.py:FUNCTION.",
        "METHOD",
        default=f"{DEFAULT_LINK_METHOD}, or {DEFAULT_NETWORK_METHOD} on a network task",
    ),
    Flag("out", "A new or empty output directory.", "DIR", default="a new one under runs/"),
    Flag("config", "A TOML file of settings. Flags override them.", "FILE"),
    TRUST_FLAG,
    *make_setting_flags(declarations.get_all_settings()),
]
WORKER_FLAGS = [
    Flag("ray", "Run on the Ray cluster at this address.", "ADDRESS"),
    Flag("workers", "Number of parallel runs.", "N", parse_number_or_string, default="one per GPU or core"),
]
TUNE_FLAGS = [
    Flag("out", "The output directory. A search in it is resumed.", "DIR"),
    Flag("trials", "Total number of trials.", "N", parse_number_or_string, default="40"),
    Flag("time_limit", "Seconds after which the search stops.", "X", parse_number_or_string, default="600"),
    *WORKER_FLAGS,
    *(flag for flag in TRAIN_FLAGS if flag.name != "out"),
]
STUDY_FLAGS = [
    Flag(
        "source",
        f"A study file in TOML, or one of: {', '.join(BUILT_IN_STUDIES)}.",
        "NAME|FILE",
        positional=True,
    ),
    Flag("out", "The study directory. Finished runs in it are skipped, and unfinished ones resumed.", "DIR"),
    Flag("quick", "Use the study's smaller scale."),
    *WORKER_FLAGS,
    Flag("dry_run", "Print the plan and the estimated time, and exit."),
]


@dataclass(frozen=True)
class Command:
    """A command. `function` takes its flags as keyword arguments, and `print_result` its result."""

    description: str
    flags: list[Flag]
    function: Callable
    print_result: Callable


COMMANDS = {
    "train": Command("Train a method on a task, and evaluate it.", TRAIN_FLAGS, api.train, tables.print_run),
    "resume": Command(
        "Finish a run from its last checkpoint, or extend it.",
        [
            RUN_FLAG,
            Flag(
                "steps",
                "A new total number of steps. The earlier result is kept.",
                "N",
                parse_number_or_string,
            ),
            TRUST_FLAG,
        ],
        api.resume,
        tables.print_run,
    ),
    "evaluate": Command(
        "Evaluate a saved run on fresh episodes.",
        [*MEASUREMENT_FLAGS, *make_setting_flags(declarations.EVALUATION_SETTINGS, RUN_DEFAULT)],
        api.evaluate,
        tables.print_metrics,
    ),
    "frontier": Command(
        "Measure reward against communication cost at every budget, and draw a conclusion.",
        [*MEASUREMENT_FLAGS, *make_setting_flags(declarations.FRONTIER_SETTINGS, RUN_DEFAULT)],
        api.frontier,
        tables.print_frontier,
    ),
    "audit": Command(
        "Test whether the messages matter, and how much loss and delay the policy tolerates.",
        [*MEASUREMENT_FLAGS, *make_setting_flags(declarations.AUDIT_SETTINGS, RUN_DEFAULT)],
        api.audit,
        tables.print_audit,
    ),
    "export": Command(
        "Write one agent's policy as ONNX, with a manifest.",
        [
            *MEASUREMENT_FLAGS,
            Flag("agent", "The agent's index.", "N", parse_number_or_string, default="0"),
            Flag("out", "A new or empty output directory.", "DIR", default="agent-N in the run directory"),
        ],
        api.export,
        tables.print_export,
    ),
    "watch": Command(
        "Render an episode and its messages as a GIF.",
        [
            *MEASUREMENT_FLAGS,
            Flag("out", "A new output file.", "FILE", default="episode.gif in the run directory"),
            *make_setting_flags(declarations.WATCH_SETTINGS, RUN_DEFAULT),
        ],
        api.watch,
        tables.print_animation,
    ),
    "trajectories": Command(
        "Write the observations, actions, rewards and messages of fresh episodes as NumPy arrays.",
        [
            *MEASUREMENT_FLAGS,
            Flag("out", "A new output file.", "FILE", default="trajectories.npz in the run directory"),
            *make_setting_flags(["episodes"], "16"),
            *make_setting_flags(declarations.WATCH_SETTINGS, RUN_DEFAULT),
        ],
        api.trajectories,
        tables.print_trajectories,
    ),
    "tune": Command(
        "Search for better hyperparameters, and confirm them on fresh seeds.",
        TUNE_FLAGS,
        api.tune,
        tables.print_tuning,
    ),
    "study": Command(
        "Compare tasks, methods and settings over seeds.", STUDY_FLAGS, api.study, tables.print_report
    ),
    "report": Command(
        "Write one HTML page, with its tables and figures.",
        [
            Flag("path", "A run, a study, or a directory of runs.", "DIR", positional=True),
            Flag("out", "The output directory.", "DIR", default="DIR/report"),
        ],
        api.report,
        tables.print_report,
    ),
    "check": Command(
        "Validate a task against the task interface.",
        [TASK_FLAG, *make_setting_flags(declarations.TASK_SETTINGS)],
        api.check,
        tables.print_check,
    ),
    "scripts": Command(
        "Evaluate a task's scripted policies.",
        [TASK_FLAG, *make_setting_flags(declarations.SCRIPT_SETTINGS)],
        api.scripts,
        tables.print_scripts,
    ),
    "list": Command("List the tasks, methods and studies.", [], api.list_registry, tables.print_registry),
}
