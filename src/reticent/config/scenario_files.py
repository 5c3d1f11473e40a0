"""The files that a SUMO scenario reads. It needs no SUMO, so that a study's plan can be made without one."""

import contextlib
import os
import re
from pathlib import Path
from xml.etree import ElementTree

INPUT_OPTIONS = {
    "net-file", "net", "n",
    "route-files", "routes", "r",
    "additional-files", "additional", "a",
    "weight-files", "weights", "w",
    "load-state",
}  # fmt: skip
"""The options of a `.sumocfg` that name input files, with their synonyms."""
FILE_REFERENCE = re.compile(
    rb"""<(?:include|calibrator|rerouter|variableSpeedSign)\s[^>]*?\b(?:href|file)\s*=\s*["']([^"']+)"""
)
"""An element of a route file or an additional file that reads another file."""


def list_scenario_files(path: Path) -> list[Path]:
    """Return `path` and the files that it names, directly or not. Only existing files are listed.

    Raises:
        OSError: If a file is unreadable.
    """
    paths = [path] if path.is_file() else []
    index = 0
    while index < len(paths):
        for name in _read_file_names(paths[index]):
            named_path = Path(os.path.normpath(paths[index].parent / name))
            if named_path.is_file() and named_path not in paths:
                paths.append(named_path)
        index += 1
    return paths


def _read_file_names(path: Path) -> list[str]:
    """Return the input files that the file at `path` names, relative to its directory."""
    if not path.name.lower().endswith("cfg"):
        return [os.fsdecode(name) for name in FILE_REFERENCE.findall(path.read_bytes())]
    names = []
    with contextlib.suppress(ElementTree.ParseError):  # SUMO reports it when it loads the scenario.
        for element in ElementTree.parse(path).iter():
            if element.tag in INPUT_OPTIONS:
                value = element.get("value") or element.get("v") or element.text or ""
                names += [os.path.expandvars(name.strip()) for name in value.split(",")]
    return names
