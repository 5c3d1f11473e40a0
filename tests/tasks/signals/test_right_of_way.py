"""Junctions without a signal, at which every approaching vehicle yields to another."""

import pytest
from fixtures.sumo_networks import make_env, needs_sumo, run_episode, write_network

pytestmark = needs_sumo
ARM_POSITIONS = {"w": (-200, 0), "e": (200, 0), "n": (0, 200), "s": (0, -200)}


@pytest.mark.parametrize(
    ("junction_type", "routes"),
    [("zipper", ["we", "ne"]), ("right_before_left", ["we", "ew", "ns", "sn"])],
)
def test_simultaneous_arrivals_do_not_deadlock(tmp_path, junction_type, routes):
    """Each route is 400 m at 10 m/s, and has a vehicle every 10 s. A deadlock would last 180 s."""
    nodes = [f'<node id="{name}" x="{x}" y="{y}"/>' for name, (x, y) in ARM_POSITIONS.items()]
    nodes.append(f'<node id="x" x="0" y="0" type="{junction_type}"/>')
    nodes += ['<node id="a" x="400" y="0" type="traffic_light"/>', '<node id="b" x="600" y="0"/>']
    edge_ids = ["ea", "ab", *sorted({edge for start, end in routes for edge in (f"{start}x", f"x{end}")})]
    edges = [f'<edge id="{start}{end}" from="{start}" to="{end}" speed="10"/>' for start, end in edge_ids]
    net_path, routes_path = tmp_path / "crossing.net.xml", tmp_path / "crossing.rou.xml"
    write_network(net_path, nodes, edges)
    flows = [f'<flow id="{a}{b}" from="{a}x" to="x{b}" begin="0" end="100" period="10"/>' for a, b in routes]
    routes_path.write_text(f"<routes>{''.join(flows)}</routes>")

    env = make_env("signals", net=net_path, routes=routes_path, seconds=220)
    states, outcomes = run_episode(env, lambda states: 0)

    assert outcomes.measures["trips"][-1, 0] == 10 * len(routes)
    assert 40 < outcomes.measures["time_in_system"][-1, 0] < 70
    assert states.traffic.wait_seconds.max() < 30
