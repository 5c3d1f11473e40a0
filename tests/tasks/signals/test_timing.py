"""Legal timing, the controllers that SUMO runs, and `mean_delay`, each checked by SUMO's own outputs."""

import itertools
import runpy
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from fixtures.sumo_networks import MAX_EPISODE_STEPS, make_env, needs_sumo, run_episode, write_street_scenario

from reticent.environments.host import keys_to_seeds
from reticent.errors import TaskError
from reticent.tasks.signals.cache import make_cache_directory
from reticent.tasks.signals.controllers import make_scripted_policies
from reticent.tasks.signals.scenario import Signal

pytestmark = needs_sumo
SIGNAL_LOG = runpy.run_path(Path(__file__).parents[3] / "benchmarks/signal_log.py")
PROGRAM = """<tlLogic id="a" type="static" programID="custom">
<phase duration="40" state="Gr" minDur="12" maxDur="28"/><phase duration="3" state="yr"/>
<phase duration="2" state="rr"/><phase duration="40" state="rG"/><phase duration="3" state="ry"/>
</tlLogic>"""


@pytest.fixture
def scenario(tmp_path):
    path = write_street_scenario(tmp_path)
    event = f'<timedEvent type="SaveTLSStates" source="a" dest="{tmp_path.name}.xml"/>'
    (tmp_path / "programs.add.xml").write_text(f"<additional>{PROGRAM}{event}</additional>")
    return path


def read_logged_states(scenario):
    path = make_cache_directory() / "outputs" / f"{scenario.parent.name}.xml"
    return SIGNAL_LOG["read_signal_states"](path)["a"]


def list_durations(states, state):
    """Return the length of each complete run of `state`."""
    return [len(list(group)) for shown, group in itertools.groupby(states) if shown == state][:-1]


def test_checker_finds_each_kind_of_violation():
    signal = Signal("a", ["Gr", "rG"], min_green_seconds=[2, 2], max_green_seconds=[3, 3], all_red_seconds=1)

    def count_violations(states):
        return len(list(SIGNAL_LOG["find_violations"](signal, states.split(), 2)))

    assert count_violations("Gr Gr yr yr rr rG rG") == 0
    for states in "Gr yr yr rr rG", "Gr Gr Gr Gr yr", "Gr Gr yr rr rG", "Gr Gr yr yr rG":
        assert count_violations(states) == 1, states


def test_random_actions_break_no_rule_of_the_network_in_either_simulator(scenario):
    phases = {}
    for simulator in "fast", "sumo":
        env = make_env("signals", net=scenario, simulator=simulator, seconds=1200)
        rng = np.random.default_rng(0)
        states, _ = run_episode(env, lambda states, rng=rng: rng.integers(2, size=2))
        phases[simulator] = states.sensor_data.phase
    np.testing.assert_array_equal(*phases.values())
    signal, logged_states = env.task.network.signals[0], read_logged_states(scenario)
    assert (signal.min_green_seconds, signal.max_green_seconds) == ([12, 0], [28, 0])
    assert list(SIGNAL_LOG["find_violations"](signal, logged_states, 3)) == []
    # A step of 10 s has 3 s of yellow and 2 s of red, so a green lasts 5 s plus a multiple of 10 s.
    assert set(list_durations(logged_states, "Gr")[1:]) == {15, 25}
    assert set(list_durations(logged_states, "rr")) == {2}


def test_action_mask_holds_a_phase_to_its_minimum_and_ends_it_at_its_maximum(scenario):
    env = make_env("signals", net=scenario, min_green=20, max_green=30, all_red=0)
    states, _ = run_episode(env, lambda states: 0, steps=4)
    masks = jax.vmap(env.observe)(states).legal[:, 0, 0]
    assert states.green_seconds[:, 0, 0].tolist() == [10, 20, 30, 7]
    assert masks.tolist() == [[True, False], [True, True], [False, True], [False, True]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"max_green": 14}, "min_green=12 and max_green=14"), ({"interval": 5}, "yellow=3 and all_red=2")],
)
def test_impossible_timing_is_refused_by_name(scenario, settings, message):
    with pytest.raises(TaskError, match=message):
        make_env("signals", net=scenario, **settings)


def test_actuated_varies_each_green_within_its_limits(scenario):
    env = make_env("signals", net=scenario, simulator="sumo")
    run_episode(env, make_scripted_policies(env.task)["actuated"])
    durations = list_durations(read_logged_states(scenario), "Gr")
    assert min(durations) == 12 < max(durations) <= 28


def test_own_plan_has_the_mean_delay_of_a_plain_sumo_run(scenario):
    import sumo

    routes = scenario.with_name("street.rou.xml")
    routes.write_text(routes.read_text().replace('end="300" period="6"', 'end="390" period="2"'))
    env = make_env("signals", net=scenario, simulator="sumo")
    _, outcomes = run_episode(env, make_scripted_policies(env.task)["own-plan"])
    assert set(list_durations(read_logged_states(scenario), "Gr")) == {40}

    [seed] = keys_to_seeds(jax.random.split(jax.random.key(0), (MAX_EPISODE_STEPS, 1))[0])
    flags = [f"--tripinfo-output.write-{kind}" for kind in ("unfinished", "undeparted")]
    command = [Path(sumo.SUMO_HOME, "bin", "sumo"), "-c", scenario, "--seed", str(seed), *flags]
    subprocess.run(command, check=True, capture_output=True)
    trips = [trip.attrib for trip in ElementTree.parse(scenario.with_name("trips.xml")).iter("tripinfo")]
    assert any(float(trip["depart"]) < 0 for trip in trips)
    expected = np.mean([float(trip["timeLoss"]) + float(trip["departDelay"]) for trip in trips])
    assert outcomes.measures["mean_delay"][-1, 0] == pytest.approx(expected, rel=1e-3)
