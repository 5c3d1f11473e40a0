"""Scripted baseline policies for Traffic Junction. Each maps a batch of states to actions, in NumPy."""

from collections import defaultdict

import numpy as np
from jaxtyping import Bool, Int

from reticent.tasks.base import ScriptedPolicy
from reticent.tasks.junction import BRAKE_ACTION, GAS_ACTION, Junction, JunctionState
from reticent.tasks.junction_layout import JunctionLayout

QUEUE_CELLS = 4
"""The distance from a crossing within which a car brakes for the car ahead."""
BrakeMask = Bool[np.ndarray, "episode car"]
"""Actions as booleans: True is `BRAKE_ACTION`."""
Reservations = set[tuple[int, int]]
"""Reserved (time step, cell index) pairs."""


def make_scripted_policies(task: Junction) -> dict[str, ScriptedPolicy]:
    """Return the scripted policies for `task`, by name."""
    return {
        "gas": lambda states: np.full(states.alive.shape, GAS_ACTION),
        "brake": lambda states: np.full(states.alive.shape, BRAKE_ACTION),
        "give-way": lambda states: yield_to_left(states, task.layout),
        "planner": ReservationPlanner(task.layout),
    }


def yield_to_left(states: JunctionState, layout: JunctionLayout) -> BrakeMask:
    """Brake for a car that comes from the left at a crossing, and queue before the crossing.

    This needs a vision radius of 1 and no messages. A car never brakes on an entry or inside a crossing.

    Args:
        states: A batch of states.
        layout: The task's road layout.
    """
    progress = np.asarray(states.progress)
    padded_routes = np.pad(layout.routes, ((0, 0), (0, QUEUE_CELLS + 1)))
    lookahead_steps = progress[..., None] + np.arange(QUEUE_CELLS + 1)
    lookahead_cells = padded_routes[np.asarray(states.route)[..., None], lookahead_steps]
    current_cell, next_cell = lookahead_cells[..., 0], lookahead_cells[..., 1]
    is_crossing = layout.crossing_mask[lookahead_cells]
    heading = next_cell - current_cell
    left_offset = np.where(abs(heading) == 1, -layout.padded_size * heading, heading // layout.padded_size)

    def is_occupied(cell: Int[np.ndarray, "episode car"]) -> Bool[np.ndarray, "episode car"]:
        return ((cell[..., None] == current_cell[:, None]) & states.alive[:, None]).any(-1)

    must_queue = is_crossing.any(-1) & is_occupied(next_cell)
    is_blocked = np.where(is_crossing[..., 1], is_occupied(next_cell + left_offset), must_queue)
    return is_blocked & ~is_crossing[..., 0] & (progress > 0)


class ReservationPlanner:
    """Prioritized planning on the full state: each new car reserves a path around the earlier reservations.

    Attributes:
        routes: The cell indices of each route.
        reservations: Episode index -> its reservations.
        brake_schedule: Time step -> the (episode, car) pairs that brake then.
        step_count: The number of calls so far.
    """

    def __init__(self, layout: JunctionLayout) -> None:
        self.routes = [route[route > 0].tolist() for route in layout.routes]
        self.reservations: dict[int, Reservations] = defaultdict(set)
        self.brake_schedule: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.step_count = 0

    def __call__(self, states: JunctionState) -> BrakeMask:
        for episode, car in np.argwhere(states.alive & (states.age == 0)).tolist():
            route = self.routes[states.route[episode, car]]
            for brake_step in self._reserve_path(route, self.reservations[episode]):
                self.brake_schedule[brake_step].append((episode, car))
        brake_mask = np.zeros(states.alive.shape, bool)
        for episode, car in self.brake_schedule.pop(self.step_count, ()):
            brake_mask[episode, car] = True
        self.step_count += 1
        return brake_mask

    def _reserve_path(self, route: list[int], reservations: Reservations) -> list[int]:
        """Add a free path along `route` to `reservations`, and return the time steps at which it brakes.

        A path lists the car's progress at each step. The depth-first search tries advancing first, so the
        car brakes as late as possible. If no path is free, nothing is reserved and the result is empty.
        """
        stack = [[0]]
        visited = set()
        while stack:
            path = stack.pop()
            step = self.step_count + len(path) - 1
            progress = path[-1]
            if progress == len(route):
                cells = [route[index] for index in path[:-1]]
                reservations.update(enumerate(cells, start=self.step_count))
                return (self.step_count + np.flatnonzero(np.diff(path) == 0)).tolist()
            if (step, progress) in visited or (step, route[progress]) in reservations:
                continue
            visited.add((step, progress))
            if progress > 0:  # Never brake on the entry, where the next car may be spawned.
                stack.append([*path, progress])
            stack.append([*path, progress + 1])
        return []
