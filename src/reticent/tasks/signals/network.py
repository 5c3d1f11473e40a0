"""A loaded network's signals and observed lanes, as padded tables that both simulators share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from reticent.tasks.signals.scenario import Scenario, Signal


@dataclass(frozen=True)
class SignalNetwork:
    """The signals of a scenario, and the lanes that they observe.

    Attributes:
        scenario: The scenario that was loaded.
        signals: The signals, in agent order.
        lane_ids: The SUMO ids of the lanes that have a sensor. The lane tables below hold indices into this
            list, and are padded with `len(lane_ids)`.
        lane_lengths: The length of each of those lanes, in meters.
        observed_lanes: Each link's incoming lane, followed by any that are observed together with it.
        outgoing_lanes: Each link's outgoing lane.
        agent_by_edge: Edge id -> the agent to which the vehicles on that edge are assigned.
        begin_seconds: The simulation time at which an episode starts.
        horizon: The number of steps per episode.
        positions: The position of each signal, in meters.
        edge_shapes: The polyline of each edge that allows passenger cars, in meters.
    """

    scenario: Scenario
    signals: Sequence[Signal]
    lane_ids: list[str]
    lane_lengths: Float[np.ndarray, " lane"]
    observed_lanes: Int[np.ndarray, "agent link observed_lane"]
    outgoing_lanes: Int[np.ndarray, "agent link"]
    agent_by_edge: dict[str, int]
    begin_seconds: float
    horizon: int
    positions: Float[np.ndarray, "agent 2"]
    edge_shapes: list[Float[np.ndarray, "point 2"]]

    @property
    def incoming_lanes(self) -> Int[np.ndarray, "agent link"]:
        """Each link's incoming lane."""
        return self.observed_lanes[..., 0]

    @property
    def link_count(self) -> int:
        """The padded number of links per signal."""
        return self.outgoing_lanes.shape[1]


def pad_rows(rows: Sequence[Sequence[int]], fill_value: int) -> Int[np.ndarray, "row column"]:
    """Stack `rows` of unequal length, padded with `fill_value`, into an array of at least one column."""
    column_count = max([1, *map(len, rows)])
    table = np.full((len(rows), column_count), fill_value)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return table
