"""Scenarios on real road networks: Monaco and New York."""

import json
import math
from importlib import resources

from reticent.config.task_settings import MonacoSettings, NewYorkSettings
from reticent.tasks.signals.custom import inspect_files
from reticent.tasks.signals.downloads import RemoteFile, fetch_file
from reticent.tasks.signals.scenario import (
    PEAK_HOUR_OPTIONS,
    ControlConfig,
    Flow,
    Scenario,
    Signal,
    write_route_file,
)

MONACO_NET_FILE = RemoteFile(
    "cts198859/deeprl_signal_control/c3cadbd088a3f6946ecba667fd07cbd689947d32/real_net/data/in/most.net.xml",
    "f6cac3323549267944b31be1d78e0f10b0f09dc7d5d6cb2a21193638b3a14faa",
)
MONACO_BLOCKADE_ACTIONS = {0: 3, 7: 2, 9: 1, 11: 1, 22: 1, 26: 1}
"""Agent index -> the phase that blocks its entry. Every other agent holds phase 0."""

NEW_YORK_167_URL_PATH = "Wei9711/BayesG/63c9f1d451320dda06b32e5b7ca637967f9505d0/envs/NewYork167/"
NEW_YORK_436_URL_PATH = (
    "CDM1619/Networked-MB-MARL/748ca8d369a108123227292d581c3602514c6291/algorithms/envs/Large_city_data/"
)
NEW_YORK_NET_FILES = {
    167: RemoteFile(
        NEW_YORK_167_URL_PATH + "newyork167.net.xml",
        "5ff332106bbacca92d2663f5517ea4b7dbc60e7ce97abc3a066eec4ccd226841",
    ),
    436: RemoteFile(
        NEW_YORK_436_URL_PATH + "newyork_map.net.xml", "be9b232271a98236147679125546335b14735802"
    ),
}
NEW_YORK_ROUTE_FILES = {
    167: RemoteFile(
        NEW_YORK_167_URL_PATH + "newyork167.rou.xml",
        "a03459181f35502260a51dde57589e9bbb88cfb24e57863af61d0ba646f44fc2",
    ),
    436: RemoteFile(
        NEW_YORK_436_URL_PATH + "newyork_map.rou.xml",
        "ed92b81cb181c28d3ce873a36b01f90b81a5a3daed6d64902dc50250aa2c12ab",
    ),
}
NEW_YORK_HORIZON = 500
NEW_YORK_CONTROL = ControlConfig(
    interval_seconds=20,
    yellow_seconds=None,
    observation_unit=1 / 200,
    max_halted_per_link=math.inf,
    reward_divisor=10_000,
)


def make_monaco_scenario(settings: MonacoSettings) -> Scenario:
    """Build the Monaco scenario (Chu et al. 2020). It downloads the network if `settings` has none."""
    monaco = json.loads(resources.files("reticent.tasks").joinpath("data/monaco.json").read_text())
    net_path = settings.net or fetch_file(MONACO_NET_FILE, "--net")
    route_path = write_route_file([Flow(flow["edges"], flow["rates"]) for flow in monaco["flows"]])
    signals = [
        Signal(entry["name"], entry["phases"], entry["neighbours"], entry["upstream"])
        for entry in monaco["signals"]
    ]
    return Scenario(
        name=net_path,
        sumo_options={"--net-file": net_path, "--route-files": route_path, **PEAK_HOUR_OPTIONS},
        control=ControlConfig(),
        signals=signals,
        blockade_actions=[MONACO_BLOCKADE_ACTIONS.get(agent, 0) for agent in range(len(signals))],
    )


def make_new_york_scenario(settings: NewYorkSettings) -> Scenario:
    """Build the Manhattan scenario of Ma et al. (2024). It downloads any file that `settings` lacks."""
    route_options = inspect_files(settings, {"route-files": settings.routes})
    net_path = settings.net or fetch_file(NEW_YORK_NET_FILES[settings.agents], "--net")
    route_paths = settings.routes or fetch_file(NEW_YORK_ROUTE_FILES[settings.agents], "--routes")
    end_seconds = NEW_YORK_HORIZON * NEW_YORK_CONTROL.interval_seconds
    return Scenario(
        name=net_path,
        sumo_options={
            "--net-file": net_path,
            "--route-files": route_paths,
            "--end": end_seconds,
            **route_options,
        },
        control=NEW_YORK_CONTROL,
    )
