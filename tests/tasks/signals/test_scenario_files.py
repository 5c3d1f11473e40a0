"""The task `signals` reads a user's options, demand and programs as SUMO does, or refuses them."""

import gzip
import pickle
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from fixtures.sumo_networks import (
    ROUTES_XML,
    make_env,
    needs_sumo,
    run_episode,
    write_street_scenario,
)

import reticent
from reticent.config.run import RunConfig
from reticent.config.sumo_files import read_default_options
from reticent.config.sumo_options import (
    UNKNOWN_OPTION_REASON,
    OptionSupport,
    get_option_support,
    get_refusal_reason,
)
from reticent.reports.collection import StudyDirectory
from reticent.runs.directory import RunDirectory
from reticent.runs.experiment import make_vector_env
from reticent.studies.plan import read_plan
from reticent.tasks.signals.right_of_way import _has_active_foe
from reticent.tasks.signals.tables import Connection

pytestmark = needs_sumo
SEED = 7
INTERVAL_SECONDS = 10
CALIBRATOR_XML = (
    '<route id="exit" edges="bs"/><calibrator id="c" edge="bs" pos="10" output="calibrator.xml">'
    '<flow begin="0" end="300" route="exit" vehsPerHour="900" speed="10"/></calibrator>'
)
SPEED_SIGN_XML = '<variableSpeedSign id="v" lanes="ab_0"><step time="20" speed="3"/></variableSpeedSign>'
REROUTER_XML = (
    '<rerouter id="r" edges="ab">'
    '<interval begin="0" end="200"><destProbReroute id="bs"/></interval></rerouter>'
)
VAPORIZER_XML = '<vaporizer id="ab" begin="50" end="100"/>'
DETECTOR_XML = '<inductionLoop id="d" lane="ab_0" pos="5" period="60" file="detector.xml"/>'
DEPART_EDGE_XML = '<vehicle id="inner" depart="0" departEdge="1"><route edges="wa ab be"/></vehicle>'
STOP_XML = '<trip id="bus" depart="0" from="wa" to="be"><stop lane="ab_0" duration="40"/></trip>'
JUMP_XML = (
    '<vehicle id="jump" depart="0"><route edges="wa be"/><stop edge="wa" duration="1" jump="30"/></vehicle>'
)
ZONE_TRIP_XML = '<flow id="zone" begin="0" end="50" period="1" fromJunction="w" toJunction="e"/>'


@pytest.fixture(scope="module")
def street_directory(tmp_path_factory):
    return write_street_scenario(tmp_path_factory.mktemp("street")).parent


@pytest.fixture
def write_scenario(street_directory, tmp_path):
    """Return a function that writes a scenario on the street network, and returns its `.sumocfg`."""

    def write_files(options, demand_xml=None, additional_xml=""):
        directory = tmp_path / "my scenario"
        directory.mkdir(exist_ok=True)
        shutil.copy(street_directory / "street.net.xml", directory)
        routes_xml = ROUTES_XML if demand_xml is None else f"<routes>{demand_xml}</routes>"
        (directory / "street.rou.xml").write_text(routes_xml)
        (directory / "street.add.xml").write_text(f"<additional>{additional_xml}</additional>")
        options = {"n": "street.net.xml", "r": "street.rou.xml", "a": "street.add.xml"} | options
        elements = [f'<{name} value="{value}"/>' for name, value in options.items()]
        (directory / "street.sumocfg").write_text(f"<configuration>{''.join(elements)}</configuration>")
        return directory / "street.sumocfg"

    return write_files


def format_program(signal_id, phases, phase_seconds=20):
    elements = "".join(f'<phase duration="{phase_seconds}" state="{phase}"/>' for phase in phases)
    return f'<tlLogic id="{signal_id}" type="static" programID="test">{elements}</tlLogic>'


def run_sumo_episode(env, steps_per_phase=2):
    """Cycle through each signal's actions in one SUMO worker, and return the last sensor fields."""
    try:
        env.pool.call("reset", {0: SEED})
        for step in range(env.horizon):
            fields = env.pool.call("step", {0: step // steps_per_phase % env.task.phase_counts})[0]
            assert sum(fields["assigned_count"]) == fields["loaded_count"] - fields["arrived_count"]
    finally:
        env.close()
    return fields


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_no_file_of_the_user_changes(write_scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {
        "end": 400,
        "save-state.period": 100,
        "save-state.period.keep": 1,
        "save-configuration": "saved.xml",
        "save-template": "template.xml",
        "log": "log.txt",
        "summary": "summary.xml",
        "output-prefix": "new-",
        "device.ssm.probability": 1,
        "verbose": "true",
        "print-options": "true",
    }
    event_xml = '<timedEvent type="SaveTLSStates" source="a" dest="lights.xml"/>'
    net = write_scenario(options, additional_xml=DETECTOR_XML + CALIBRATOR_XML + event_xml)
    for name in ("state_100.00.xml.gz", "log.txt", "summary.xml", "detector.xml", "calibrator.xml"):
        for directory in (tmp_path, net.parent):
            (directory / name).write_text("existing results")
    expected_files = read_files(tmp_path)
    run_sumo_episode(make_env("signals", net=net))
    assert read_files(tmp_path) == expected_files


def test_removed_vehicles_never_arrive(write_scenario):
    """The 50 vehicles from w wait at a red light until they are removed. The 30 from n have green."""
    options = {"end": 900, "time-to-teleport": 5, "time-to-teleport.remove": "true"}
    programs_xml = format_program("a", ["Gr"]) + format_program("b", ["GG"])
    fields = run_sumo_episode(make_env("signals", net=write_scenario(options, additional_xml=programs_xml)))
    assert (fields["loaded_count"], fields["arrived_count"]) == (80, 30)
    assert fields["assigned_count"] == [50, 0]


def test_new_run_covers_unsorted_demand_and_stored_run_keeps_its_task(write_scenario):
    """The second flow is out of order, and starts before the first by more than SUMO reads ahead."""
    demand_xml = (
        '<trip id="first" depart="0" from="wa" to="be"/>'
        '<flow id="late" from="wa" to="be" begin="7200" end="7500" period="10"/>'
        '<flow id="early" from="na" to="bs" begin="100" end="400" period="10"/>'
    )
    net = write_scenario({}, demand_xml, format_program("b", ["GG", "yy", "rr"]))
    task = make_env("signals", net=net).task
    assert task.simulator.tables.loaded_by_second[-1, -1] == 61
    assert task.horizon == (7490 + 900) // INTERVAL_SECONDS
    assert task.network.signals[1].phases == ["GG", "rr"]

    stored_config = RunConfig.resolve({"task": "signals", "net": net}, saved=True).for_evaluation({})
    stored_task = make_vector_env(stored_config).task
    assert stored_task.simulator.tables.loaded_by_second[-1, -1] == 1
    assert stored_task.horizon == 360
    assert stored_task.network.signals[1].phases == ["GG"]


def test_new_york_reads_route_files_as_the_task_signals_does(write_scenario):
    """The second flow is out of order. Each has 30 vehicles."""
    late_xml = '<flow id="late" from="wa" to="be" begin="900" end="1200" period="10"/>'
    early_xml = '<flow id="early" from="na" to="bs" begin="0" end="300" period="10"/>'
    directory = write_scenario({}, late_xml + early_xml).parent
    files = {"net": directory / "street.net.xml", "routes": directory / "street.rou.xml"}
    task = make_env("signals-newyork", **files).task
    assert task.simulator.tables.loaded_by_second[-1, -1] == 60

    write_scenario({}, DEPART_EDGE_XML)
    with pytest.raises(reticent.UsageError, match=r'does not model departEdge="1" .* Use --simulator sumo'):
        make_env("signals-newyork", **files)


def test_study_keeps_the_scenario_version_of_its_stored_runs(write_scenario, tmp_path):
    """A new study of this scenario would select SUMO. The stored run used the fast simulator."""
    net = write_scenario({"end": 100}, additional_xml=CALIBRATOR_XML)
    study_path = tmp_path / "study.toml"
    study_path.write_text(f'tasks = ["signals"]\nmethods = ["silent"]\nseeds = [0, 1]\nnet = ["{net}"]')
    directory = StudyDirectory(tmp_path / "study")
    run_name = next(iter(read_plan(str(study_path), quick=False).runs))
    stored_config = RunConfig.resolve(
        {"task": "signals", "method": "silent", "net": net, "simulator": "fast"}
    )
    config_path = RunDirectory.create(stored_config, directory.runs / run_name, {}).config
    config_path.write_text(config_path.read_text().replace("scenario_version = 2\n", ""))
    directory.index.write_text("{}")
    assert reticent.study(study_path, out=directory.path, dry_run=True)["to_do"] == 2


@pytest.mark.slow
def test_episode_with_no_end_time_lasts_at_most_one_day(write_scenario):
    net = write_scenario({}, '<flow id="a" from="wa" to="be" begin="0" end="100000" period="600"/>')
    assert make_env("signals", net=net).horizon == 8640


def test_nema_actions_and_joined_signal_load_identically_under_any_hash_seed(tmp_path, monkeypatch):
    net = write_street_scenario(tmp_path, 'type="traffic_light" tl="joined"')
    phases = {"2": "Grrr", "6": "rrGg", "4": "rGrr", "8": "rrrG"}
    parameters = {"ring1": "0,2,0,4", "ring2": "0,6,0,8", "barrier2Phases": "2,6", "barrierPhases": "4,8"}
    timing = 'duration="90" minDur="5" maxDur="50" vehext="2" yellow="3" red="2"'
    elements = [f'<phase name="{name}" state="{state}" {timing}/>' for name, state in phases.items()]
    elements += [f'<param key="{key}" value="{value}"/>' for key, value in parameters.items()]
    program_xml = f'<tlLogic id="joined" type="NEMA" programID="rings">{"".join(elements)}</tlLogic>'
    (tmp_path / "programs.add.xml").write_text(f"<additional>{program_xml}</additional>")
    serialized_tasks = set()
    for hash_seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        task = make_env("signals", net=net).task
        serialized_tasks.add(pickle.dumps((task.network, task.simulator.tables)))
    assert task.network.signals[0].phases == ["GrGg", "rGrG"]
    assert len(serialized_tasks) == 1


def test_every_option_of_sumo_has_a_treatment():
    refused_names = [
        name for name in read_default_options() if get_option_support(name) is OptionSupport.REFUSED
    ]
    assert [name for name in refused_names if get_refusal_reason(name) == UNKNOWN_OPTION_REASON] == []
    assert {"load-state", "mesosim", "device.fcd-replay.files"} <= set(refused_names)
    assert get_option_support("option-of-a-later-release") is OptionSupport.REFUSED


@pytest.mark.parametrize(
    ("options", "additional_xml", "message"),
    [
        ({"mesosim": "true"}, "", "mesosim is true, but the mesoscopic model"),
        ({"load-state": "state.xml"}, "", "load-state is .*state.xml, but an episode"),
        ({"time-to-telport": 5}, "", "SUMO error: .*'time-to-telport'"),
        ({}, '<wautJunction wautID="w" junctionID="a"/>', "<wautJunction> in .*street.add.xml"),
    ],
)
def test_unsupported_scenario_is_refused(write_scenario, options, additional_xml, message):
    with pytest.raises(reticent.UsageError, match=message):
        make_env("signals", net=write_scenario(options, additional_xml=additional_xml))


@pytest.mark.parametrize(
    ("options", "demand_xml", "additional_xml", "cause"),
    [
        ({}, None, CALIBRATOR_XML, "<calibrator> in street.add.xml"),
        ({}, None, SPEED_SIGN_XML, "<variableSpeedSign> in street.add.xml"),
        ({}, None, REROUTER_XML, "<rerouter> in street.add.xml"),
        ({}, DEPART_EDGE_XML, "", 'departEdge="1" in street.rou.xml'),
        ({}, STOP_XML, "", "<stop> in street.rou.xml"),
        ({"carfollow.model": "IDM"}, None, "", "the option default.carfollowmodel=IDM"),
    ],
)
def test_unmodelled_feature_selects_sumo(write_scenario, options, demand_xml, additional_xml, cause):
    net = write_scenario(options, demand_xml, additional_xml)
    assert RunConfig.for_task("signals", {"net": net}).task_settings.get_result_labels() == {
        "simulator": "sumo"
    }
    with pytest.raises(reticent.UsageError, match=f"'fast' does not model {cause}. Use --simulator sumo"):
        make_env("signals", net=net, simulator="fast")


def test_default_simulator_is_fast_until_a_file_needs_sumo(write_scenario):
    options = {"step-length": "1.0", "scale": 2, "tripinfo": "trips.xml", "mesosim": "false"}
    net = write_scenario(options, additional_xml=DETECTOR_XML)
    assert RunConfig.for_task("signals", {"net": net}).task_settings.simulator == "fast"
    net.with_name("street.rou.xml").write_bytes(gzip.compress(f"<routes>{STOP_XML}</routes>".encode()))
    assert RunConfig.for_task("signals", {"net": net}).task_settings.simulator == "sumo"


def test_right_of_way_applies_beyond_31_connections():
    """At one junction, connection 40 yields to connection 35 only, and connection 4 yields to 40 only."""
    from reticent.tasks.signals.table_builder import stack_connections

    rows = [
        Connection(bit=2**40, yield_mask=2**35),
        Connection(bit=2**35),
        Connection(bit=2**4, yield_mask=2**40),
    ]
    connections = stack_connections(rows)
    indices = np.arange(len(rows))
    must_yield = [
        _has_active_foe(connections, indices, connections.yield_mask, indices, indices == foe)
        for foe in indices
    ]
    assert np.argwhere(must_yield).tolist() == [[0, 2], [1, 0]]


RANDOM_OPTIONS = [
    {"scale": 1.5},
    {"begin": 40},
    {"route-steps": 20},
    {"random-depart-offset": 15},
    {"time-to-teleport": 12},
    {"time-to-teleport": 12, "time-to-teleport.remove": "true"},
    {"collision.action": "remove", "collision.mingap-factor": 1.5},
    {"step-length": 0.5},
    {"step-length": 0.3},
    {"step-method.ballistic": "true"},
    {"max-num-vehicles": 10},
    {"ignore-route-errors": "true"},
    {"default.carfollowmodel": "IDM"},
    {"device.rerouting.probability": 1, "device.rerouting.period": 30},
    {"lateral-resolution": 0.8},
    {"mesosim": "true"},
    {"save-state.period": 100, "fcd-output": "fcd.xml", "human-readable-time": "true"},
]
RANDOM_ADDITIONAL_XML = [CALIBRATOR_XML, SPEED_SIGN_XML, REROUTER_XML, VAPORIZER_XML, DETECTOR_XML]
RANDOM_VEHICLE_XML = [DEPART_EDGE_XML, STOP_XML, JUMP_XML, ZONE_TRIP_XML]
RANDOM_RATES = ['period="7"', 'number="12"', 'vehsPerHour="400"', 'probability="0.1"']
RANDOM_PROGRAMS = {"a": [["Gr", "rG"], ["rG", "Gr"], ["Gg"]], "b": [["GG"], ["GG", "rr"]]}


def sample_subset(rng, items, probability):
    return [item for item in items if rng.random() < probability]


def sample_scenario(rng):
    """Return the options, the demand and the additional elements of a random scenario."""
    options = {"end": 900} if rng.random() < 0.7 else {}
    for option_group in sample_subset(rng, RANDOM_OPTIONS, 0.08):
        options |= option_group
    demand_elements = sample_subset(rng, RANDOM_VEHICLE_XML, 0.1)
    if ZONE_TRIP_XML in demand_elements:
        options["junction-taz"] = "true"
    for index, begin in enumerate(rng.integers(200, size=rng.integers(1, 4))):
        demand_elements.append(
            f'<flow id="{index}" from="{rng.choice(["wa", "na"])}" to="{rng.choice(["be", "bs"])}" '
            f'begin="{begin}" end="{begin + 100}" {rng.choice(RANDOM_RATES)}/>'
        )
    additional_elements = sample_subset(rng, RANDOM_ADDITIONAL_XML, 0.1)
    for signal_id, programs in RANDOM_PROGRAMS.items():
        additional_elements.append(format_program(signal_id, programs[rng.integers(len(programs))]))
    return options, "".join(demand_elements), "".join(additional_elements)


def count_in_plain_sumo(net, removes_on_teleport):
    """Return the vehicles that became due and those that arrived, from SUMO's own statistics."""
    import sumo

    command = [Path(sumo.SUMO_HOME, "bin", "sumo"), "-c", net, "--seed", str(SEED)]
    command += ["--statistic-output", "statistics.xml", "--tripinfo-output", "trips.xml"]
    log = subprocess.run(command, cwd=net.parent, check=True, capture_output=True, text=True).stderr
    if "should be sorted" in log:
        subprocess.run([*command, "--route-steps", "0"], cwd=net.parent, check=True, capture_output=True)
    vehicles = ElementTree.parse(net.with_name("statistics.xml")).find("vehicles").attrib
    causes = [
        trip.get("vaporized") for trip in ElementTree.parse(net.with_name("trips.xml")).iter("tripinfo")
    ]
    arrived_count = causes.count("") + (0 if removes_on_teleport else causes.count("teleport"))
    return int(vehicles["inserted"]) + int(vehicles["waiting"]), arrived_count


@pytest.mark.parametrize(
    ("seed", "run_fast_simulator"),
    [
        *((seed, False) for seed in range(3)),
        *(pytest.param(seed, True, marks=pytest.mark.slow) for seed in range(3, 63)),
    ],
)
def test_counts_of_random_scenario_agree_with_plain_sumo(write_scenario, seed, run_fast_simulator):
    """The agents follow the scenario's own programs, so SUMO simulates the same episode in both cases."""
    options, demand_xml, additional_xml = sample_scenario(np.random.default_rng(seed))
    net = write_scenario(options | {"seed": SEED}, demand_xml, additional_xml)
    if "mesosim" in options or options.get("step-length") == 0.3:
        with pytest.raises(reticent.UsageError, match=r"mesosim|step-length"):
            make_env("signals", net=net)
        return
    env = make_env("signals", net=net, yellow=0, simulator="sumo")
    fields = run_sumo_episode(env)
    # In plain SUMO, each program must also start with the episode.
    offset_xml = additional_xml.replace("<tlLogic", f'<tlLogic offset="{env.task.network.begin_seconds}"')
    write_scenario(options | {"seed": SEED}, demand_xml, offset_xml)
    expected_counts = count_in_plain_sumo(net, "time-to-teleport.remove" in options)
    assert (fields["loaded_count"], fields["arrived_count"]) == expected_counts

    if run_fast_simulator and RunConfig.for_task("signals", {"net": net}).task_settings.simulator == "fast":
        env = make_env("signals", net=net, yellow=0)
        states, _ = run_episode(
            env, lambda states: states.sensor_data.step_count[:, None] // 2 % env.task.phase_counts
        )
        sensor_data = states.sensor_data
        assert (sensor_data.loaded_count[-1, 0], sensor_data.arrived_count[-1, 0]) == expected_counts
