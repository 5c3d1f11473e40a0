"""The sentences that state a frontier's conclusion."""

from collections.abc import Mapping
from typing import Any

REASON_SENTENCES = {
    "no_better_than_random_play": (
        "The policy is no better than random play at any budget. Check that the reward depends on the "
        "actions, and train for more --steps."
    ),
    "still_improving": "The policy was still improving when training ended. Train for more --steps.",
    "gates_lose_to_random": (
        "At some budget, the learnt routing loses to random routing. Train for more --steps, or compare with "
        "--method random."
    ),
}


def format_conclusion(frontier: Mapping[str, Any]) -> list[str]:
    """Return the sentences for the `conclusion` and the `default_budget` in a saved `frontier`."""
    match frontier.get("conclusion"):
        case None:
            return ["This frontier was saved without a conclusion. reticent frontier DIR measures one."]
        case "no_gain":
            return [
                "No gain: messages do not raise this policy's return. Stay silent: budget 0.",
                "This speaks of this policy only. Another one may use messages better.",
            ]
        case "communication_helps":
            sentences = ["Communication helps."]
        case _:
            sentences = ["Inconclusive.", *(REASON_SENTENCES[reason] for reason in frontier["reasons"])]
    if frontier["helps"]:
        rule = "the least that keeps 99% of the gain"
    else:
        rule = "the full one" if frontier["default_budget"] else "since the full one has a lower return"
    return [*sentences, f"The automatic budget is {frontier['default_budget']:.3g}, {rule}."]
