"""The task `signals` on user-supplied networks, in both simulators."""

import dataclasses
import importlib.util
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from fixtures.sumo_networks import ROUTES_XML, make_env, needs_sumo, run_episode, write_street_scenario

import reticent
from reticent.environments.base import JaxVectorEnv
from reticent.tasks.signals.controllers import make_scripted_policies

pytestmark = needs_sumo
SMALL_RUN = {"envs": 2, "minibatches": 1, "rollout": 10, "steps": 40, "episodes": 2, "progress": False}
parametrize_simulator = pytest.mark.parametrize("simulator", ["fast", "sumo"])


def select_first_phase(states):
    return 0


@parametrize_simulator
def test_red_light_blocks_all_vehicles_and_reward_counts_pending_vehicles(tmp_path, simulator):
    """From second 0, 50 vehicles are due every 6 s and 30 every 10 s. None has teleported by second 300."""
    net = write_street_scenario(tmp_path, programs={"a": ["rr"]})
    env = make_env("signals", net=net, simulator=simulator, seconds=300)
    states, outcomes = run_episode(env, select_first_phase)
    assert outcomes.reward[-1, 0].tolist() == [-80, 0]
    assert states.sensor_data.vehicle_count[-1].sum() < 55
    assert outcomes.measures["trips"].max() == 0
    departure_times = np.concatenate([6 * np.arange(50), 10 * np.arange(30)])
    assert outcomes.measures["time_in_system"][-1, 0] == pytest.approx(
        np.mean(300 - departure_times), abs=0.5
    )
    assert outcomes.shaped.sum(0).tolist() == outcomes.reward[-1].tolist()


@parametrize_simulator
@pytest.mark.parametrize(
    ("junction_attributes", "programs", "expected_phase_counts"),
    [
        ('type="traffic_light"', {"a": ["Gr", "yr", "rr", "rG", "ry", "rr"], "b": ["GG"]}, [2, 1]),
        ('type="traffic_light"', {"a": ["Gr", "rG"], "b": ["GG", "rr"]}, [2, 2]),
        ('type="traffic_light" tl="joined"', {"joined": ["GrGG", "rGGG"]}, [2]),
    ],
)
def test_unusual_programs_conserve_vehicles_and_preserve_user_output_files(
    tmp_path, simulator, junction_attributes, programs, expected_phase_counts
):
    user_output = tmp_path / "trips.xml"
    user_output.write_text("existing results")
    env = make_env(
        "signals", net=write_street_scenario(tmp_path, junction_attributes, programs), simulator=simulator
    )
    assert env.task.phase_counts.tolist() == expected_phase_counts
    states, outcomes = run_episode(env, make_scripted_policies(env.task)["fixed-time"])
    sensor_data = states.sensor_data
    assert (sensor_data.assigned_count.sum(-1) == sensor_data.loaded_count - sensor_data.arrived_count).all()
    assert outcomes.measures["trips"][-1, 0] >= 70
    assert user_output.read_text() == "existing results"


def test_vehicles_never_overlap_in_fast_simulator(rng):
    env = make_env("signals-grid", agents=9)
    states, _ = run_episode(env, lambda states: rng.integers(5, size=(2, 9)), env_count=2, steps=300)
    has_leader = env.task.simulator.slot_indices[1:] < states.traffic.vehicle_count[..., None, :]
    headways = np.diff(states.traffic.distance, axis=-2)[has_leader]
    assert len(headways) > 50_000
    assert headways.min() >= 5


def test_episode_begins_at_first_departure(tmp_path):
    write_street_scenario(tmp_path)
    routes = tmp_path / "late.rou.xml"
    routes.write_text(ROUTES_XML.replace('begin="0" end="300"', 'begin="25200" end="25500"'))
    network = make_env("signals", net=tmp_path / "street.net.xml", routes=routes).task.network
    assert network.begin_seconds == 25_200
    assert network.horizon == 360


@pytest.mark.parametrize(
    ("demand_xml", "expected_loaded_count"),
    [
        ('<trip id="a" depart="10.5" from="wa" to="be"/><trip id="b" depart="20" from="wa" to="be"/>', 2),
        ('<flow id="a" begin="0" number="2400" from="wa" to="be"/>', 3),
    ],
)
@parametrize_simulator
def test_simulators_load_same_demand(tmp_path, simulator, demand_xml, expected_loaded_count):
    """A flow with no end time lasts a day: 2,400 vehicles are one every 36 s, and so 3 in 100 s."""
    write_street_scenario(tmp_path)
    routes = tmp_path / "street.rou.xml"
    routes.write_text(f"<routes>{demand_xml}</routes>")
    env = make_env(
        "signals", net=tmp_path / "street.net.xml", routes=routes, simulator=simulator, seconds=100
    )
    states, _ = run_episode(env, select_first_phase)
    assert states.sensor_data.loaded_count[-1] == expected_loaded_count


@pytest.mark.parametrize(
    ("options_xml", "message"),
    [
        ('<step-length value="0.3"/>', "step-length is 0.3 s"),
        ('<verbose value="true"/><weight-files value="missing.xml"/>', "SUMO error: [^.]*missing.xml"),
    ],
)
def test_check_reports_invalid_sumo_option(tmp_path, options_xml, message):
    net = write_street_scenario(tmp_path)
    net.write_text(net.read_text().replace("<end", f"{options_xml}<end"))
    with pytest.raises(reticent.UsageError, match=message):
        reticent.check("signals", net=net)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("street.rou.xml", None, r"SUMO error: .*street.rou.xml' is not accessible"),
        ("street.net.xml", '<net version="1.20"><edge', r"SUMO error: .*street.net.xml.* line/column"),
        ("street.rou.xml", ROUTES_XML.replace('"be"', '"nowhere"'), "SUMO error: .*'nowhere'"),
        ("street.rou.xml", ROUTES_XML.replace('"be"', '"na"'), "SUMO error: .*'along.0' has no valid route"),
        (
            "street.rou.xml",
            '<routes><vehicle id="v" depart="0"><route edges="wa be"/></vehicle></routes>',
            "'v' has no valid route.* edge 'wa'",
        ),
        ("street.rou.xml", "<routes/>", "No vehicle of .*street.rou.xml departs"),
        ("programs.add.xml", "<a><tlLogic id='a' type='static' programID='x'/></a>", "SUMO error: .*'a'"),
    ],
)
def test_train_reports_invalid_file_and_creates_no_run_directory(tmp_path, file_name, content, message):
    net = write_street_scenario(tmp_path)
    if content is None:
        (tmp_path / file_name).unlink()
    else:
        (tmp_path / file_name).write_text(content)
    with pytest.raises(reticent.UsageError, match=f"street.sumocfg: .*{message}"):
        reticent.train("signals", net=net, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_check_rejects_network_without_signals(tmp_path):
    with pytest.raises(reticent.UsageError, match=r"street.net.xml has no traffic signals"):
        reticent.check("signals", net=write_street_scenario(tmp_path, 'type="priority"'))


@pytest.mark.parametrize(
    ("city", "signal_count"),
    [
        ("cologne", 1),
        ("cologne", 3),
        ("cologne", 8),
        ("ingolstadt", 1),
        ("ingolstadt", 7),
        ("ingolstadt", 21),
    ],
)
def test_sumo_rl_networks_load_unmodified(city, signal_count):
    package = importlib.util.find_spec("sumo_rl")
    if package is None:
        pytest.skip("needs sumo-rl")
    name = f"{city}{signal_count}"
    env = make_env("signals", net=Path(package.origin).parent / "nets" / "RESCO" / name / f"{name}.sumocfg")
    assert env.graph.agent_count == signal_count
    assert env.horizon == 360


def test_run_trained_in_fast_simulator_evaluates_and_fine_tunes_in_sumo(tmp_path):
    net = write_street_scenario(tmp_path)
    fast_run = reticent.train("signals", "dppo", net=net, hidden=8, out=tmp_path / "fast", **SMALL_RUN)
    fast_evaluation = fast_run.evaluate(simulator="fast")
    assert fast_run.config.task_settings.simulator == fast_evaluation["simulator"] == "fast"
    assert fast_run.summary["simulator"] == "sumo"
    assert fast_run.summary["time_in_system"] == pytest.approx(fast_evaluation["time_in_system"], rel=0.4)

    sumo_run = reticent.train(start_from=fast_run.path, simulator="sumo", out=tmp_path / "sumo", **SMALL_RUN)
    max_weight_change = abs(sumo_run.policy.encoder.weight - fast_run.policy.encoder.weight).max()
    assert sumo_run.summary["simulator"] == "sumo"
    assert 0 < max_weight_change < 0.01

    with pytest.raises(reticent.UsageError, match=r"does not match its config.toml"):
        reticent.train(start_from=fast_run.path, hidden=16, out=tmp_path / "mismatched")
    assert not (tmp_path / "mismatched").exists()
    assert not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_concurrent_commands_leave_no_sumo_worker_when_stopped(tmp_path, stop_signal):
    task_arguments = "signals", "--net", write_street_scenario(tmp_path), "--simulator=sumo"
    train_worker_count, scripts_worker_count = 2, 8

    def start_command(command, *flags):
        arguments = [sys.executable, "-m", "reticent", command, *task_arguments, *flags]
        return psutil.Popen(arguments, stderr=subprocess.PIPE)

    train_process = start_command(
        "train",
        "--method=silent",
        f"--envs={train_worker_count}",
        "--minibatches=1",
        "--out",
        tmp_path / "run",
    )
    scripts_process = start_command("scripts", "--episodes=9999")
    processes = train_process, scripts_process
    metrics_path = tmp_path / "run" / "metrics.csv"
    while not metrics_path.exists() or len(scripts_process.children()) < scripts_worker_count:
        assert all(process.poll() is None for process in processes)
        time.sleep(0.1)
    workers = [worker for process in processes for worker in process.children()]
    for process in processes:
        process.send_signal(stop_signal)
        _, stderr = process.communicate(timeout=60)
        assert b"Traceback" not in stderr
    _, remaining_workers = psutil.wait_procs(workers, timeout=1)
    assert len(workers) == train_worker_count + scripts_worker_count
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in remaining_workers)


def test_fast_simulator_does_not_deadlock_on_ingolstadt21_without_teleports(careful_compiler):
    """Its compound junction would lock within 8 minutes, and two lanes whose heads swap within 12."""
    package = importlib.util.find_spec("sumo_rl") or pytest.skip("needs sumo-rl")
    path = Path(package.origin).parent / "nets/RESCO/ingolstadt21/ingolstadt21.sumocfg"
    task = make_env("signals", net=path, min_green=0, max_green=0, all_red=0).task
    task.simulator.tables = dataclasses.replace(task.simulator.tables, teleport_seconds=np.inf)
    states, _ = run_episode(JaxVectorEnv(task, None), make_scripted_policies(task)["fixed-time"], steps=180)
    assert states.traffic.wait_seconds.max() < 300
