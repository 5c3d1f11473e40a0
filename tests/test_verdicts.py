"""The rule that judges the papers' claims."""

import pytest
from verdicts import Claim, decide_higher, make_claim_row

from reticent.estimates import Estimate
from reticent.reports.collection import SeedGroup
from reticent.reports.record import BehaviorRecord, RunRecord


def make_groups(lead):
    """Return two groups of three seeds with a standard deviation of 1, whose means are `lead` and 0."""

    def make_group(mean):
        summaries = [{"reward": Estimate(mean + offset)} for offset in (-1, 0, 1)]
        records = [RunRecord({}, {}, summary, {}, BehaviorRecord(), {}) for summary in summaries]
        return SeedGroup("task", "method", dict(enumerate(records)))

    return {} if lead is None else {"task": {"first": make_group(lead), "second": make_group(0)}}


def judge_lead(groups):
    return "", decide_higher(groups["task"]["first"], groups["task"]["second"])


@pytest.mark.parametrize(
    ("short_lead", "long_lead", "expected_verdict"),
    [
        (2.3, 2.3, "holds"),
        (-2.3, -2.3, "does not hold"),
        (2.2, 2.3, 'cannot tell: needs about 5 seeds, and leans to "holds"'),
        (-3, -1.4, 'cannot tell: needs about 10 seeds, and leans to "does not hold"'),
        (0.9, 0.9, 'cannot tell: needs about 20 seeds, and leans to "holds"'),
        (0.1, 3, "cannot tell: needs over 500 seeds"),
        (-1, 3, "cannot tell: the two lengths point opposite ways, so needs a longer run"),
        (None, 3, "cannot tell: needs a second length"),
        (None, None, "cannot tell: needs its runs"),
    ],
)
def test_verdict_matches_hand_arithmetic(short_lead, long_lead, expected_verdict):
    """With n seeds the margin is t(2n - 2) sqrt(2 / n): 2.27, 1.46, 0.94, 0.12 for n = 3, 5, 10, 500."""
    row = make_claim_row(Claim("", "", judge_lead), make_groups(short_lead), make_groups(long_lead))
    assert row["Verdict"] == expected_verdict
