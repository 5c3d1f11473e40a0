"""The diagnostic tasks and their reference values. To add one, write its module and an entry here."""

from dataclasses import dataclass

from reticent.config.task_settings import TaskSettings


@dataclass(frozen=True)
class DiagnosticSettings(TaskSettings):
    """A diagnostic task has no settings, because its reference holds for one size only."""

    def get_vector_env_reference(self) -> str:
        return "reticent.environments.episodic:EpisodicVectorEnv"


@dataclass(frozen=True)
class Reference:
    """The known values of a diagnostic task. Its class's docstring derives them.

    Attributes:
        metric: The name of the task's headline metric, in which the scores are given.
        optimum: The best expected score with one exchange of messages per step.
        best_silent: The best expected score without messages. The policy may have memory.
        sufficient_usage: The usage of a simple protocol that reaches `optimum`. It is not a lower bound.
        random_play: The expected score of uniformly random actions. Required if no messages are needed.
        held_out: Whether the task was written after the default settings were tuned.
    """

    metric: str
    optimum: float
    best_silent: float
    sufficient_usage: float
    random_play: float | None = None
    held_out: bool = False

    @property
    def needs_messages(self) -> bool:
        return self.optimum > self.best_silent

    def compute_gap_fraction(self, score: float) -> float:
        """Map `optimum` to 1, and to 0 `best_silent`, or `random_play` if no messages are needed."""
        baseline = self.best_silent if self.needs_messages else self.random_play
        assert baseline is not None, "random_play is required if optimum equals best_silent."
        return (score - baseline) / (self.optimum - baseline)


@dataclass(frozen=True)
class Diagnostic:
    """The registry entry of a diagnostic task.

    Attributes:
        summary: The description in `reticent list`.
        builder: The `module:class` of the task, relative to `reticent.tasks.diagnostics`.
        reference: Its known values.
        continuous: Whether its actions are continuous.
        version: Incremented whenever the same state, action and key give another result.
    """

    summary: str
    builder: str
    reference: Reference
    continuous: bool = False
    version: int = 1


DIAGNOSTICS = {
    "ring-estimation": Diagnostic(
        "Estimate both neighbors' bits, which rarely change.",
        "ring_estimation:RingEstimation",
        Reference("accuracy", optimum=1.0, best_silent=1 / 2, sufficient_usage=(1 + 39 * 0.05) / 40),
    ),
    "hallway": Diagnostic(
        "Enter the goal at the same step, for a sparse team reward.",
        "hallway:Hallway",
        Reference("success", optimum=1.0, best_silent=1.0, sufficient_usage=0.0, random_play=0.00039),
    ),
    "sensor": Diagnostic(
        "Scan for targets in pairs. One bit saves a useless scan.",
        "sensor:Sensor",
        Reference("score", optimum=15.0, best_silent=12.5, sufficient_usage=(1 + 9 / 2) / (10 * 6)),
    ),
    "goal-recall": Diagnostic(
        "Act on a goal that one agent observes, at the first step only.",
        "goal_recall:GoalRecall",
        Reference("score", optimum=1.0, best_silent=1 / 4, sufficient_usage=3 / (20 * 12)),
    ),
    "line-relay": Diagnostic(
        "Relay a symbol over three hops.",
        "line_relay:LineRelay",
        Reference("score", optimum=(2 / 4 + 18) / 20, best_silent=1 / 4, sufficient_usage=3 / (20 * 6)),
    ),
    "majority-bit": Diagnostic(
        "Select the majority of seven agents' bits, new at each step.",
        "majority_bit:MajorityBit",
        Reference("score", optimum=1.0, best_silent=1 / 2, sufficient_usage=7 * (1 + 9 / 2) / (10 * 56)),
    ),
    "peer-lookup": Diagnostic(
        "Request one peer's symbol, and respond to others' requests.",
        "peer_lookup:PeerLookup",
        Reference("score", optimum=1.0, best_silent=1 / 4, sufficient_usage=2 / (2 * 6)),
    ),
    "target-tracking": Diagnostic(
        "Output the real coordinates that another agent observes.",
        "target_tracking:TargetTracking",
        Reference("score", optimum=1.0, best_silent=0.0, sufficient_usage=3 / (5 * 12)),
        continuous=True,
    ),
    "own-symbol": Diagnostic(
        "Select one's own symbol. Messages are useless.",
        "own_symbol:OwnSymbol",
        Reference("score", optimum=1.0, best_silent=1.0, sufficient_usage=0.0, random_play=1 / 4),
    ),
    "scout-report": Diagnostic(
        "Combine two scouts' reports. Agents differ in observations and actions.",
        "scout_report:ScoutReport",
        Reference("score", optimum=1.0, best_silent=1 / 4, sufficient_usage=3 / (10 * 12), held_out=True),
    ),
    "agent-turnover": Diagnostic(
        "Inform each agent that arrives, while others leave.",
        "agent_turnover:AgentTurnover",
        Reference(
            "score",
            optimum=1.0,
            best_silent=1 / 4,
            sufficient_usage=(3 + 19 * 0.2) / (20 * 12),
            held_out=True,
        ),
    ),
    "scaled-parity": Diagnostic(
        "Select the XOR of two bits, for rewards near -5,000.",
        "scaled_parity:ScaledParity",
        Reference(
            "score",
            optimum=1.0,
            best_silent=1 / 2,
            sufficient_usage=4 * (1 + 3 / 2) / (20 * 12),
            held_out=True,
        ),
    ),
    "highest-bid": Diagnostic(
        "Find out whether one's own real number is the highest.",
        "highest_bid:HighestBid",
        Reference(
            "score",
            optimum=1.0,
            best_silent=1 / 4 + 3 / 4 * 2 ** (-1 / 3),
            sufficient_usage=1 / 10,
            held_out=True,
        ),
    ),
    "rare-alarm": Diagnostic(
        "React within the step to an alarm that one agent observes.",
        "rare_alarm:RareAlarm",
        Reference(
            "score", optimum=1.0, best_silent=1 - 0.98 * (1 - 0.98**4), sufficient_usage=0.02, held_out=True
        ),
    ),
}
