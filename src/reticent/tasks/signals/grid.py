"""The square grid scenario of Chu et al. (2020) at any size: its network, phases and demand."""

import itertools
import math
import re
import subprocess
import tempfile
from pathlib import Path

from reticent.config.task_settings import GridSettings
from reticent.tasks.signals.cache import write_cache_file
from reticent.tasks.signals.scenario import (
    PEAK_HOUR_OPTIONS,
    ControlConfig,
    Flow,
    Scenario,
    Signal,
    write_route_file,
)

GridNode = tuple[int, int]
"""A column and a row, counted from the south-west junction."""

BLOCK_METERS = 200
BOUNDARY_EDGE_METERS = 75
PHASES = "GGgrrrGGgrrr", "rrrGrGrrrGrG", "rrrGGrrrrGGr", "rrrGGGrrrrrr", "rrrrrrrrrGGG"
STREET_ATTRIBUTES = 'priority="2" numLanes="2" speed="20"'
AVENUE_ATTRIBUTES = 'priority="1" numLanes="1" speed="11"'
LEFT_TURN_WAIT_ATTRIBUTE = ' contPos="7.89"'
"""Where a left turn waits in the published network. netconvert's default is now farther back, and blocks the
avenue."""

ARM_OFFSETS = (0, 1), (1, 0), (0, -1), (-1, 0)
"""The offsets from a junction to the nodes north, east, south and west of it."""
RIGHT_TURN, THROUGH, LEFT_TURN = 1, 2, 3
"""A movement, as the number of arms counterclockwise from its approach to its exit."""

# Vehicles per hour in each flow period.
SOUTHBOUND_RATES = 264, 461, 594, 660, 495, 330, 165
EASTBOUND_RATES = 440, 770, 990, 1100, 825, 550, 275
NORTHBOUND_RATES = 0, 0, 0, 166, 444, 499, 555, 444, 333, 111
WESTBOUND_RATES = 0, 0, 0, 277, 740, 832, 925, 740, 555, 185

GRID_CONTROL = ControlConfig(
    detector_length=50,
    halting_speed=1.39,
    observation_unit=5,
    max_observation=2,
    max_halted_per_link=math.inf,
)


def make_grid_scenario(settings: GridSettings) -> Scenario:
    """Build the grid scenario with `settings.agents` signals."""
    size = math.isqrt(settings.agents)
    grid = GridNetwork(size)
    net_path = grid.write_net_file()
    route_path = write_route_file(grid.make_flows())
    return Scenario(
        name="signals-grid",
        sumo_options={"--net-file": net_path, "--route-files": route_path, **PEAK_HOUR_OPTIONS},
        control=GRID_CONTROL,
        signals=grid.make_signals(),
        blockade_actions=[int(0 < x < size - 1 and y in (0, size - 1)) for x, y in grid.junction_ids],
    )


class GridNetwork:
    """A grid of two-lane east-west streets and one-lane north-south avenues.

    Attributes:
        size: The number of junctions per side. Boundary nodes lie in the columns and rows -1 and `size`.
        junction_ids: The SUMO id of each signalized junction, in agent order.
        node_ids: The SUMO id of each junction and each boundary node.
        edges: The start and end node of each edge.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.junction_ids = {(x, y): f"nt{1 + y * size + x}" for y in range(size) for x in range(size)}
        south_and_east = [(x, -1) for x in range(size)] + [(size, y) for y in range(size)]
        north_and_west = [(size - 1 - x, size - 1 - y) for x, y in south_and_east]
        boundary_ids = {node: f"np{index}" for index, node in enumerate(south_and_east + north_and_west, 1)}
        self.node_ids = self.junction_ids | boundary_ids
        outgoing = {(node, adjacent) for node in self.junction_ids for adjacent in _get_adjacent_nodes(node)}
        incoming = {(end, start) for start, end in outgoing}
        self.edges = sorted(outgoing | incoming)

    def make_signals(self) -> list[Signal]:
        """Return one signal per junction. Its neighbors are the adjacent junctions."""
        signals = []
        for junction, junction_id in self.junction_ids.items():
            adjacent_junctions = [node for node in _get_adjacent_nodes(junction) if node in self.junction_ids]
            signals.append(Signal(junction_id, PHASES, [self.node_ids[node] for node in adjacent_junctions]))
        return signals

    def make_flows(self) -> list[Flow]:
        """Return the demand on the inner avenues and on every other street.

        The first wave (southbound and eastbound) exits on the mirror-image road. The second (northbound and
        westbound) exits on the road by which it entered.
        """
        size = self.size
        last = size - 1
        avenues = range(1, last)
        streets = range(0, size, 2)

        def make_flow(origin: GridNode, destination: GridNode, hourly_rates: tuple[int, ...]) -> Flow:
            entry_edge = self._get_edge_id(origin, self._get_nearest_junction(origin))
            exit_edge = self._get_edge_id(self._get_nearest_junction(destination), destination)
            return Flow([entry_edge, exit_edge], hourly_rates)

        return [
            *(make_flow((last - x, size), (x, -1), SOUTHBOUND_RATES) for x in avenues),
            *(make_flow((-1, last - y), (size, y), EASTBOUND_RATES) for y in streets),
            *(make_flow((x, -1), (x, size), NORTHBOUND_RATES) for x in avenues),
            *(make_flow((size, y), (-1, y), WESTBOUND_RATES) for y in streets),
        ]

    def write_net_file(self) -> str:
        """Generate the SUMO network file in the cache, and return its path."""
        net_xml = self._match_published_network(self._run_netconvert())
        # Drop the header. It holds a timestamp, which would change the file's hash on every call.
        net_element = net_xml[net_xml.index("<net ") : net_xml.index("</net>")] + "</net>"
        return write_cache_file(net_element, ".net.xml")

    def _run_netconvert(self) -> str:
        """Return the network XML that netconvert builds from the grid's plain XML files."""
        import sumo

        elements_by_file = {
            "node": self._format_nodes(),
            "edge": self._format_edges(),
            "connection": self._format_connections(),
            "tllogic": self._format_programs(),
        }
        command = [str(Path(sumo.SUMO_HOME, "bin", "netconvert")), "--output-file", "stdout"]
        with tempfile.TemporaryDirectory() as directory:
            for name, elements in elements_by_file.items():
                Path(directory, name).write_text("\n".join([f"<{name}s>", *elements, f"</{name}s>"]))
                command += [f"--{name}-files", name]
            return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout

    def _match_published_network(self, net_xml: str) -> str:
        """Patch the two differences between netconvert's output and the published network."""
        street_ids = {self._get_edge_id(start, end) for start, end in self.edges if _is_street(start, end)}

        def remove_street_lanes(match: re.Match[str]) -> str:
            lane_ids = [lane for lane in match["lanes"].split() if lane.rpartition("_")[0] not in street_ids]
            return match["prefix"] + " ".join(lane_ids)

        # In the published network, a left turn that waits inside the junction does not yield to the street.
        pattern = r'(?P<prefix>type="internal".* incLanes=")(?P<lanes>[^"]*)'
        net_xml = re.sub(pattern, remove_street_lanes, net_xml)
        # The remainder of that turn rounds to 1 cm less, which is enough to change the episode of a seed.
        return net_xml.replace('length="8.96"', 'length="8.97"')

    def _format_nodes(self) -> list[str]:
        return [
            f'<node id="{node_id}" x="{self._get_coordinate(x)}" y="{self._get_coordinate(y)}" '
            f'type="{"traffic_light" if (x, y) in self.junction_ids else "priority"}"/>'
            for (x, y), node_id in self.node_ids.items()
        ]

    def _format_edges(self) -> list[str]:
        return [
            f'<edge id="{self._get_edge_id(start, end)}" from="{self.node_ids[start]}" '
            f'to="{self.node_ids[end]}" '
            f"{STREET_ATTRIBUTES if _is_street(start, end) else AVENUE_ATTRIBUTES}/>"
            for start, end in self.edges
        ]

    def _format_connections(self) -> list[str]:
        """Return one connection per movement. A street's lane 1 is only for left turns from and into it."""
        elements = []
        movements = RIGHT_TURN, THROUGH, LEFT_TURN
        for junction, arm, movement in itertools.product(self.junction_ids, range(4), movements):
            adjacent_nodes = _get_adjacent_nodes(junction)
            start, end = adjacent_nodes[arm], adjacent_nodes[arm - movement]
            is_left_from_street = movement == LEFT_TURN and _is_street(start, junction)
            is_left_from_avenue = movement == LEFT_TURN and not _is_street(start, junction)
            elements.append(
                f'<connection from="{self._get_edge_id(start, junction)}" '
                f'to="{self._get_edge_id(junction, end)}" '
                f'fromLane="{int(is_left_from_street)}" toLane="{int(is_left_from_avenue)}"'
                f"{LEFT_TURN_WAIT_ATTRIBUTE if is_left_from_avenue else ''}/>"
            )
        return elements

    def _format_programs(self) -> list[str]:
        phases = "".join(f'<phase duration="30" state="{phase}"/>' for phase in PHASES)
        return [
            f'<tlLogic id="{junction_id}" type="static" programID="0" offset="0">{phases}</tlLogic>'
            for junction_id in self.junction_ids.values()
        ]

    def _get_edge_id(self, start: GridNode, end: GridNode) -> str:
        return f"{self.node_ids[start]}_{self.node_ids[end]}"

    def _get_nearest_junction(self, boundary_node: GridNode) -> GridNode:
        return next(node for node in _get_adjacent_nodes(boundary_node) if node in self.junction_ids)

    def _get_coordinate(self, index: int) -> int:
        """Return the position in meters of the column or row `index`."""
        if index < 0:
            return -BOUNDARY_EDGE_METERS
        if index >= self.size:
            return BLOCK_METERS * (self.size - 1) + BOUNDARY_EDGE_METERS
        return BLOCK_METERS * index


def _get_adjacent_nodes(node: GridNode) -> list[GridNode]:
    x, y = node
    return [(x + x_offset, y + y_offset) for x_offset, y_offset in ARM_OFFSETS]


def _is_street(start: GridNode, end: GridNode) -> bool:
    """Return whether the edge from `start` to `end` runs east-west."""
    return start[1] == end[1]
