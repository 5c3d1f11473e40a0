"""The settings of the built-in methods."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from reticent.config.fields import Settings, scalar_field
from reticent.errors import UsageError

BUDGET_HELP = (
    "Communication budget: the usage, on a radio the transmission rate, or for a range method the range "
    "cost. "
    "'auto' is the least that keeps 99% of the measured gain, and 'knee' is the frontier's knee."
)
BIT_PENALTY_HELP = (
    "Coefficient of a message's estimated bits in the loss. Above 0, the dial sends integers whose lengths "
    "are learned."
)
RANGE_HELP = "Communication range in hops: exact for fixed-range, else a maximum. The diameter caps it."
DEFAULT_MAX_HOPS = 30
MAX_COPIES = 4
MAGIC_HEAD_COUNT = 4
"""Attention heads in MAGIC's first round."""

message_field = partial(scalar_field, topic="message")


@dataclass(frozen=True)
class MethodSettings(Settings):
    """Base class of a method's own settings."""

    topic = "method"

    @property
    def max_hops(self) -> int | None:
        """Hops that the neighbor table must span. None keeps the task's own table."""
        return None


@dataclass(frozen=True)
class MessageSizeSettings(MethodSettings):
    """Settings of a method with learned messages."""

    message: int = message_field(32, "Message size in values, excluding any attention key.", 1, 1024)


@dataclass(frozen=True)
class MessageEncodingSettings(MessageSizeSettings):
    """Adds per-receiver messages and quantization."""

    addressed: bool = message_field(False, "Encode a separate message for each peer, from the link features.")
    precision: int = message_field(
        32, "Bits per message value. Below 32, messages are quantised and have no attention key.", 1, 32
    )


@dataclass(frozen=True)
class AggregatorSettings(MessageSizeSettings):
    """Adds the choice of message aggregator."""

    reader: Literal["mean", "attention", "multi-head"] = message_field(
        "mean", "Aggregator of the received messages."
    )


@dataclass(frozen=True)
class ReaderChoice(AggregatorSettings, MessageEncodingSettings):
    """All settings of a learned message: its size, its encoding and its aggregator."""


@dataclass(frozen=True)
class DdclSettings(AggregatorSettings):
    bit_penalty: float = message_field(0.001, BIT_PENALTY_HELP, 0, 100)


@dataclass(frozen=True)
class TarmacSettings(MessageEncodingSettings):
    rounds: int = scalar_field(1, "Communication rounds per step.", 1, 4)


@dataclass(frozen=True)
class I2cSettings(MessageSizeSettings):
    percentile: float = scalar_field(60.0, "Percentile of causal influence above which to request.", 1, 99)


@dataclass(frozen=True)
class MagicSettings(MessageSizeSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.message % MAGIC_HEAD_COUNT:
            raise UsageError(
                f"message must be a multiple of magic's {MAGIC_HEAD_COUNT} heads, not {self.message}."
            )


@dataclass(frozen=True)
class CommformerSettings(MessageEncodingSettings):
    sparsity: float = scalar_field(0.4, "Fraction of its neighbours that each agent receives from.")


@dataclass(frozen=True)
class RandomSettings(ReaderChoice):
    budget: float = scalar_field(0.5, BUDGET_HELP)


@dataclass(frozen=True)
class LagrangianSettings(ReaderChoice):
    budget: float = scalar_field(0.35, BUDGET_HELP)
    price_scale: float = scalar_field(2.0, "Scale of the Lagrange multiplier in the gate loss.", 0.001, 100)


@dataclass(frozen=True)
class MultiBudgetSettings(ReaderChoice):
    """Settings of a link method that trains every budget."""

    initial_slack: float | Literal["auto"] = scalar_field(
        "auto", "How far toward full communication each budget starts. 'auto' is 0.5, or 0.9 with a cache."
    )


@dataclass(frozen=True)
class DialSettings(MultiBudgetSettings):
    budget: float | Literal["auto", "knee"] = scalar_field("auto", BUDGET_HELP, 0, MAX_COPIES)
    copies: int = scalar_field(
        1, "Repetitions of each message, against packet loss. Each one is metered.", 1, MAX_COPIES
    )
    sees_budget: bool = scalar_field(False, "Condition the whole actor on the budget, not only its gates.")
    bit_penalty: float = message_field(0.0, BIT_PENALTY_HELP, 0, 100)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bit_penalty and self.precision != MessageEncodingSettings.precision:
            raise UsageError(
                f"bit_penalty={self.bit_penalty} learns the bits of each value, so "
                f"precision={self.precision} cannot also be set."
            )
        if not isinstance(self.budget, str) and self.budget > self.copies:
            raise UsageError(
                f"budget must be a number from 0 to {self.copies}, 'auto' or 'knee', not {self.budget}."
            )


@dataclass(frozen=True)
class TriggerSettings(MultiBudgetSettings):
    budget: float | Literal["auto", "knee"] = scalar_field("auto", BUDGET_HELP)


@dataclass(frozen=True)
class SendOnChangeSettings(TriggerSettings):
    send_timeout: int = scalar_field(10, "Steps without a message after which a link comes first.", 1, 100)


@dataclass(frozen=True)
class NdqSettings(ReaderChoice):
    budget: float | Literal["auto", "knee"] = scalar_field("auto", BUDGET_HELP)
    kl_penalty: float = scalar_field(0.001, "Coefficient of the messages' KL from their prior.", 0, 100)


@dataclass(frozen=True)
class LiteralCobeSettings(ReaderChoice):
    start: float = scalar_field(0.5, "Initial usage.", 0.01, 0.99)
    gate_memory: bool = scalar_field(False, "Let the gates read the state of the actor's GRU, if it has one.")


@dataclass(frozen=True)
class PenaltySettings(LiteralCobeSettings):
    penalty: float = scalar_field(0.5, "Team reward subtracted per step at usage 1.", 0, 100_000)


@dataclass(frozen=True)
class ProbingSettings(LiteralCobeSettings):
    centred: bool = scalar_field(True, "Project the change in usage out of the gates' reward gradient.")
    balanced: bool = scalar_field(True, "Normalise advantages within each usage level.")
    optimistic: bool = scalar_field(True, "Anneal the target usage from 1 to the knee.")
    gate_entropy: bool = scalar_field(False, "Include the gates in the entropy bonus.")


@dataclass(frozen=True)
class CobeSettings(ProbingSettings):
    knee: Literal["flattening", "curvature", "chord"] = scalar_field(
        "flattening", "Criterion for the knee of the Pareto front."
    )
    margin: float = scalar_field(
        0.2, "Minimum gain in value that counts, in standard deviations across episodes.", 0, 10
    )


@dataclass(frozen=True)
class RangeSettings(MethodSettings):
    """Settings of a method that requests observations from all peers within a range."""

    range: int = scalar_field(DEFAULT_MAX_HOPS, RANGE_HELP, 0, 100)

    @property
    def max_hops(self) -> int:
        return self.range


@dataclass(frozen=True)
class FixedRangeSettings(RangeSettings):
    range: int = scalar_field(1, RANGE_HELP, 0, 100)

    @property
    def max_hops(self) -> int:
        """The full table at every range, which `learner_version` 1 uses for credit and for usage."""
        return max(self.range, DEFAULT_MAX_HOPS)


@dataclass(frozen=True)
class RangeBudgetSettings(RangeSettings):
    budget: float = scalar_field(0.25, BUDGET_HELP, 0, 100_000)


@dataclass(frozen=True)
class LearnedRangeSettings(RangeSettings):
    range_entropy: bool = scalar_field(True, "Include the range policy in the entropy bonus.")
    paired: bool = scalar_field(False, "Train the range by the action's likelihood under a second range.")


@dataclass(frozen=True)
class AcrSettings(LearnedRangeSettings, RangeBudgetSettings):
    min_price: float = scalar_field(
        0.0, "With paired, the least price of range cost, in standard deviations of the advantage.", 0, 100
    )


@dataclass(frozen=True)
class LiteralAcrSettings(RangeBudgetSettings):
    critic_learning_rate: float = scalar_field(5e-4, "The critics' initial learning rate.", 1e-8, 1)


@dataclass(frozen=True)
class DialRangeSettings(LearnedRangeSettings):
    budget: float | Literal["auto", "knee"] = scalar_field("auto", BUDGET_HELP, 0, 100_000)


@dataclass(frozen=True)
class L1Settings(RangeSettings):
    l1: float = scalar_field(1e-4, "Coefficient of the L1 penalty on the input scale.")
