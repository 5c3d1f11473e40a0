"""Checks the log of SUMO's `SaveTLSStates` event against the timing rules of a signal task."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from reticent.tasks.signals.scenario import Signal


def read_signal_states(path: Path) -> dict[str, list[str]]:
    """Return each signal's state in each second."""
    states = defaultdict(list)
    for record in ElementTree.parse(path).iter("tlsState"):
        states[record.attrib["id"]].append(record.attrib["state"])
    return states


def find_violations(signal: Signal, states: Sequence[str], yellow_seconds: int) -> Iterator[str]:
    """Describe each green phase, yellow and clearance in `states` whose length breaks a rule."""
    second = 0
    for state, group in itertools.groupby(states):
        start, second = second, second + len(list(group))
        is_clearance = start > 0 and "y" in states[start - 1] and second - start == signal.all_red_seconds
        if state in signal.phases and not is_clearance:
            phase = signal.phases.index(state)
            is_short = second - start < signal.min_green_seconds[phase] and second < len(states)
            if is_short or 0 < signal.max_green_seconds[phase] < second - start:
                yield f"{signal.id}: phase {phase} lasts {second - start} s from {start} s"
    for second, link in itertools.product(range(1, len(states)), range(len(states[0]))):
        change = states[second - 1][link] + states[second][link]
        recent = states[max(second - yellow_seconds, 0) : second]
        if change[0] in "Ggy" and change[1] == "r" and any(state[link] != "y" for state in recent):
            yield f"{signal.id}: link {link} turns red without its yellow at {second} s"
        if change in ("rG", "rg") and "y" in "".join(
            states[max(second - signal.all_red_seconds, 0) : second + 1]
        ):
            yield f"{signal.id}: link {link} turns green without its clearance at {second} s"
