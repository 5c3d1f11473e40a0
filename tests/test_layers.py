"""The architecture's rules, checked on the source."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import reticent
from reticent.config.methods import METHODS
from reticent.config.tasks import TASKS

PACKAGE = Path(reticent.__file__).parent
LAYERS = (
    "config", "tasks", "environments", "channel", "agents", "learning", "methods", "parts", "analysis",
    "plots", "deployment", "runs", "reports", "studies", "api", "cli",
)  # fmt: skip
"""From the lowest to the highest. The other top-level modules are below all of these."""
SOURCES = {
    ".".join(("reticent", *path.relative_to(PACKAGE).with_suffix("").parts)): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if not path.name.startswith("__")
}
COMMON_WORDS = {"random", "broadcast", "penalty"}
"""Method names that are also ordinary technical terms."""


def find_imports(module):
    """Return the package's modules that `module` imports, including lazy and type-only imports."""
    names = set()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names & SOURCES.keys()


def get_layer_index(module):
    layer = module.split(".")[1]
    return LAYERS.index(layer) if layer in LAYERS else -1


def test_imports_point_only_downward():
    upward_imports = [
        (module, imported)
        for module in SOURCES
        for imported in find_imports(module)
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert upward_imports == []


def test_modules_have_no_import_cycle():
    sorter = graphlib.TopologicalSorter({module: find_imports(module) for module in SOURCES})
    assert set(sorter.static_order()) == SOURCES.keys()


@pytest.mark.parametrize("layer", ["learning", "channel", "analysis", "runs"])
def test_shared_layer_names_no_task_method_or_simulator(layer):
    names = {*TASKS, *METHODS, "sumo"} - COMMON_WORDS
    pattern = re.compile(rf"(?<![a-z])({'|'.join(names)})(?![a-z])", re.IGNORECASE)
    matches = [
        (module, name)
        for module, source in SOURCES.items()
        if module.startswith(f"reticent.{layer}.") and module != "reticent.runs.stored_names"
        for name in pattern.findall(source)
    ]
    assert matches == []


def test_no_union_includes_any():
    assert [module for module, source in SOURCES.items() if re.search(r"\| Any\b|\bAny \|", source)] == []
