"""Inspects a user's SUMO files without simulating them, because the default simulator depends on them."""

import contextlib
import functools
import gzip
import math
import subprocess
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from reticent.config.sumo_options import OptionSupport, get_option_support
from reticent.config.task_settings import SumoNetworkSettings
from reticent.errors import TaskError, require_extra

FAST_SIMULATOR_TAGS = frozenset({
    "vType", "vTypeDistribution", "route", "routeDistribution", "vehicle", "trip", "flow", "interval",
    "param", "tlLogic", "phase", "condition", "assignment", "function", "WAUT", "wautSwitch",
    # These only measure, draw or define a location.
    "inductionLoop", "e1Detector", "instantInductionLoop", "laneAreaDetector", "e2Detector",
    "entryExitDetector", "e3Detector", "detEntry", "detExit", "edgeData", "laneData", "routeProbe",
    "vTypeProbe", "timedEvent", "poly", "poi", "location", "taz", "tazSource", "tazSink", "busStop",
    "trainStop", "containerStop", "access", "parkingArea", "space", "chargingStation",
})  # fmt: skip
"""The elements of route and additional files that the fast simulator models, or that move no vehicle."""
SUMO_ONLY_ATTRIBUTES = {
    "departEdge": "*",
    "arrivalEdge": "*",
    "fromTaz": "*",
    "toTaz": "*",
    "fromJunction": "*",
    "toJunction": "*",
    "insertionChecks": "*",
    "timeToTeleport": "*",
    "jmDriveAfterRedTime": "*",
    "jmIgnoreKeepClearTime": "*",
    "vClass": "rail*",
}
"""Attribute -> a glob pattern of the values that the fast simulator does not model."""
FAST_CAR_FOLLOWING_MODEL = "Krauss"
DEPARTURE_ATTRIBUTES = {
    **dict.fromkeys(("vehicle", "trip", "person", "container"), "depart"),
    **dict.fromkeys(("flow", "personFlow", "containerFlow", "interval"), "begin"),
}
GZIP_MAGIC_NUMBER = b"\x1f\x8b"
QUIET_FLAGS = "--verbose=false", "--print-options=false", "--help=false", "--version=false"
"""They override a `.sumocfg` that would make SUMO print more than the requested XML."""


class FileSummary(NamedTuple):
    """What a route file or an additional file contains.

    Attributes:
        tags: The tags of all elements below the root.
        sumo_only_feature: The first element or attribute that the fast simulator does not model, or "".
        is_sorted: Whether the departure times are known to be in ascending order.
    """

    tags: frozenset[str]
    sumo_only_feature: str
    is_sorted: bool


def read_options(settings: SumoNetworkSettings) -> dict[str, str]:
    """Return the SUMO options that `settings` selects and that are not dropped, by canonical name.

    SUMO parses a `.sumocfg` itself, so synonyms and relative paths are resolved as in a simulation.

    Raises:
        UsageError: If SUMO is not installed, or rejects the `.sumocfg`.
    """
    options = {"net-file": settings.net}
    if settings.is_configuration:
        options = _read_configuration(settings.net, _get_modification_time(settings.net))
    if settings.routes:
        options = options | {"route-files": settings.routes}
    return options


def summarize_files(options: dict[str, str], *option_names: str) -> dict[str, FileSummary]:
    """Return the summary of each file that the `option_names` of `options` list, by path."""
    paths = [path.strip() for name in option_names for path in options.get(name, "").split(",") if path]
    return {path: _summarize_file(path, _get_modification_time(path)) for path in paths}


def find_sumo_only_feature(options: dict[str, str]) -> str:
    """Describe a feature of the scenario with `options` that the fast simulator lacks, or return ""."""
    for name, value in options.items():
        if get_option_support(name) is OptionSupport.SUMO_ONLY:
            return f"the option {name}={value}"
    for path, summary in summarize_files(options, "route-files", "additional-files").items():
        if summary.sumo_only_feature:
            return f"{summary.sumo_only_feature} in {Path(path).name}"
    return ""


@functools.cache
def read_default_options() -> dict[str, str]:
    """Return the default value of every option of the installed SUMO."""
    return _request_options("--save-template=stdout")


@functools.cache
def _read_configuration(path: str, modification_time: int) -> dict[str, str]:
    """Return the options of the `.sumocfg` at `path`, except the dropped ones and those at their default."""
    try:
        options = _request_options(
            f"--configuration-file={path}",
            "--save-configuration=stdout",
            "--save-configuration.relative=false",
            *QUIET_FLAGS,
        )
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        message = " ".join(line.removeprefix("Error:").strip() for line in lines)
        raise TaskError(f"{path}: SUMO error: {message}") from None
    return {
        name: value
        for name, value in options.items()
        if get_option_support(name) is not OptionSupport.DROPPED and not _is_default(name, value)
    }


def _request_options(*flags: str) -> dict[str, str]:
    """Run SUMO with `flags`, which make it print a configuration and exit, and return its options."""
    require_extra("sumo", "sumo")
    import sumo

    command = [str(Path(sumo.SUMO_HOME, "bin", "sumo")), *flags]
    root = ElementTree.fromstring(subprocess.run(command, capture_output=True, check=True).stdout)
    return {element.tag: element.attrib["value"] for element in root.iter() if "value" in element.attrib}


def _is_default(name: str, value: str) -> bool:
    default = read_default_options()[name]
    try:
        return float(value) == float(default)
    except ValueError:
        return value.lower() == default.lower()


@functools.cache
def _summarize_file(path: str, modification_time: int) -> FileSummary:
    tags = set()
    sumo_only_feature = ""
    is_sorted = True
    previous_time = -math.inf
    for element in _iterate_elements(path):
        tags.add(element.tag)
        sumo_only_feature = sumo_only_feature or _describe_sumo_only_feature(element)
        if element.tag in DEPARTURE_ATTRIBUTES:
            time = _parse_seconds(element.get(DEPARTURE_ATTRIBUTES[element.tag], "0"))
            is_sorted = is_sorted and time >= previous_time
            previous_time = time
    return FileSummary(frozenset(tags), sumo_only_feature, is_sorted and "include" not in tags)


def _describe_sumo_only_feature(element: ElementTree.Element) -> str:
    """Name the part of `element` that the fast simulator does not model, or return ""."""
    if element.tag not in FAST_SIMULATOR_TAGS:
        return f"<{element.tag}>"
    for name, value in element.items():
        if name in SUMO_ONLY_ATTRIBUTES and fnmatchcase(value, SUMO_ONLY_ATTRIBUTES[name]):
            return f'{name}="{value}"'
        if name == "carFollowModel" and value != FAST_CAR_FOLLOWING_MODEL:
            return f'{name}="{value}"'
    return ""


def _iterate_elements(path: str) -> Iterator[ElementTree.Element]:
    """Yield each element below the root of a plain or gzipped XML file, with its attributes only.

    A missing or malformed file ends the iteration. SUMO reports it when it loads the scenario.
    """
    with contextlib.suppress(OSError, EOFError, ElementTree.ParseError), Path(path).open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(GZIP_MAGIC_NUMBER) else file
        events = ElementTree.iterparse(stream, events=["start"])
        _, root = next(events)
        for _, element in events:
            yield element
            root.clear()  # Memory use is then independent of the file's size.


def _parse_seconds(text: str) -> float:
    """Return the number in `text`. Any other form of time is NaN, which fails every comparison."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _get_modification_time(path: str) -> int:
    """Return the part of a cache key that changes when the file is edited, or 0 if there is no file."""
    try:
        return Path(path).stat().st_mtime_ns
    except OSError:
        return 0
