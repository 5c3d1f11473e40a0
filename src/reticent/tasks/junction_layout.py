"""The road layouts of Traffic Junction. Cars drive on the right."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

Cell = tuple[int, int]
"""(row, column), from the top left."""


@dataclass(frozen=True, eq=False)
class JunctionLayout:
    """A square grid of two-lane roads, and the routes across it.

    A cell index is the row-major index in the grid padded by one cell on each side. The padding keeps every
    car's vision window inside the lookup tables.

    Attributes:
        size: The side length of the grid, in cells.
        road_starts: The first row of each horizontal road, and the first column of each vertical road.
        waypoints: Entry cell -> for each route from it, the cells at which it turns and then its exit cell.
    """

    size: int
    road_starts: tuple[int, ...]
    waypoints: dict[Cell, tuple[list[Cell], ...]]

    @property
    def padded_size(self) -> int:
        return self.size + 2

    @property
    def entry_count(self) -> int:
        return len(self.waypoints)

    @property
    def road_id_count(self) -> int:
        """The number of road cell ids. A cell in a crossing is allocated two ids, and uses one."""
        return 4 * self.size * len(self.road_starts)

    @cached_property
    def routes(self) -> Int[np.ndarray, "route step"]:
        """The cell indices of each route, padded with 0."""
        routes = [
            self._trace_route([entry, *route_waypoints])
            for entry, entry_routes in self.waypoints.items()
            for route_waypoints in entry_routes
        ]
        return np.array(list(itertools.zip_longest(*routes, fillvalue=0))).T

    @cached_property
    def route_lengths(self) -> Int[np.ndarray, " route"]:
        return (self.routes > 0).sum(-1)

    @cached_property
    def cell_ids(self) -> Int[np.ndarray, " cell"]:
        """Each cell's index in the one-hot observation. A crossing has the ids of its vertical road."""
        off_road_id = self.road_id_count
        cell_ids = np.full((self.size, self.size), off_road_id)
        horizontal_ids, vertical_ids = np.arange(self.road_id_count).reshape(2, len(self.road_starts), -1)
        for row, road_ids in zip(self.road_starts, horizontal_ids, strict=True):
            cell_ids[row : row + 2] = road_ids.reshape(2, -1)
        for column, road_ids in zip(self.road_starts, vertical_ids, strict=True):
            cell_ids[:, column : column + 2] = road_ids.reshape(-1, 2)
        return np.pad(cell_ids, 1, constant_values=off_road_id).ravel()

    @cached_property
    def crossing_mask(self) -> Bool[np.ndarray, " cell"]:
        """Whether each cell is on both a horizontal and a vertical road."""
        lane_coordinates = np.add.outer(self.road_starts, [0, 1])
        is_lane = np.isin(np.arange(self.padded_size) - 1, lane_coordinates)
        return np.outer(is_lane, is_lane).ravel()

    def _trace_route(self, waypoints: list[Cell]) -> list[int]:
        """Return the cell indices along the straight segments between `waypoints`."""
        waypoint_indices = [(row + 1) * self.padded_size + column + 1 for row, column in waypoints]
        cells = waypoint_indices[:1]
        for start, end in itertools.pairwise(waypoint_indices):
            is_vertical = abs(end - start) >= self.padded_size
            direction = 1 if end > start else -1
            stride = direction * (self.padded_size if is_vertical else 1)
            cells.extend(range(start + stride, end + stride, stride))
        return cells


MEDIUM_LAYOUT = JunctionLayout(
    size=14,
    road_starts=(6,),
    waypoints={
        (0, 6): ([(13, 6)], [(6, 6), (6, 0)], [(7, 6), (7, 13)]),
        (13, 7): ([(0, 7)], [(7, 7), (7, 13)], [(6, 7), (6, 0)]),
        (7, 0): ([(7, 13)], [(7, 6), (13, 6)], [(7, 7), (0, 7)]),
        (6, 13): ([(6, 0)], [(6, 7), (0, 7)], [(6, 6), (13, 6)]),
    },
)
HARD_LAYOUT = JunctionLayout(
    size=18,
    road_starts=(4, 12),
    waypoints={
        (0, 4): (
            [(17, 4)], [(12, 4), (12, 0)], [(13, 4), (13, 17)], [(4, 4), (4, 0)],
            [(5, 4), (5, 17)], [(5, 4), (5, 12), (17, 12)], [(5, 4), (5, 13), (0, 13)],
        ),
        (0, 12): (
            [(17, 12)], [(12, 12), (12, 0)], [(13, 12), (13, 17)], [(4, 12), (4, 0)],
            [(4, 12), (4, 5), (0, 5)], [(4, 12), (4, 4), (17, 4)], [(5, 12), (5, 17)],
        ),
        (5, 0): (
            [(5, 17)], [(5, 12), (17, 12)], [(5, 13), (0, 13)], [(5, 4), (17, 4)],
            [(5, 4), (12, 4), (12, 0)], [(5, 4), (13, 4), (13, 17)], [(5, 5), (0, 5)],
        ),
        (13, 0): (
            [(13, 17)], [(13, 12), (17, 12)], [(13, 13), (0, 13)], [(13, 4), (17, 4)],
            [(13, 5), (0, 5)], [(13, 5), (5, 5), (5, 17)], [(13, 5), (4, 5), (4, 0)],
        ),
        (17, 5): (
            [(0, 5)], [(5, 5), (5, 17)], [(4, 5), (4, 0)], [(13, 5), (13, 17)],
            [(13, 5), (13, 12), (17, 12)], [(13, 5), (13, 13), (0, 13)], [(12, 5), (12, 0)],
        ),
        (17, 13): (
            [(0, 13)], [(5, 13), (5, 17)], [(4, 13), (4, 0)], [(13, 13), (13, 17)],
            [(12, 13), (12, 0)], [(12, 13), (12, 5), (0, 5)], [(12, 13), (12, 4), (17, 4)],
        ),
        (4, 17): (
            [(4, 0)], [(4, 5), (0, 5)], [(4, 4), (17, 4)], [(4, 13), (0, 13)],
            [(4, 12), (17, 12)], [(4, 12), (12, 12), (12, 0)], [(4, 12), (13, 12), (13, 17)],
        ),
        (12, 17): (
            [(12, 0)], [(12, 5), (0, 5)], [(12, 4), (17, 4)], [(12, 13), (0, 13)],
            [(12, 13), (5, 13), (5, 17)], [(12, 13), (4, 13), (4, 0)], [(12, 12), (17, 12)],
        ),
    },
)  # fmt: skip
