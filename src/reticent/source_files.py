"""Finding the source files of a user's code, without executing any of them."""

import ast
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

INSTALLATION_DIRECTORIES = {"site-packages", "dist-packages"}
FIXED_PACKAGES = {"reticent", *sys.stdlib_module_names}
"""The packages whose imports are not followed, wherever they are."""


def find_source_files(location: str) -> list[Path]:
    """Return the file of `location`, followed by the user's modules that it imports, directly or not.

    Those are the modules beside the file, or beside its top-level package. Of an installed module, only its
    own file is returned. The list is empty if there is no such file.

    Args:
        location: The path of a `.py` file, or the name of a module.
    """
    if location.endswith(".py"):
        paths = [Path(location).expanduser().absolute()]
        root = paths[0].parent
    else:
        package = location.partition(".")[0]
        root = _find_import_root(package)
        paths = _find_module_files(location, [root])[::-1]
        if package in FIXED_PACKAGES or INSTALLATION_DIRECTORIES.intersection(root.parts):
            return paths[:1]
    paths = [path for path in paths if path.is_file()]
    index = 0
    while index < len(paths):
        for imported_path in _find_imported_files(paths[index], root):
            if imported_path not in paths:
                paths.append(imported_path)
        index += 1
    return paths


def _find_import_root(package: str) -> Path:
    """Return the directory from which the top-level module `package` is imported."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # It is `__main__`, or the name is empty.
        spec = None
    if spec is not None and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).parent
    if spec is not None and spec.has_location and spec.origin:
        return Path(spec.origin).parent
    return Path.cwd()


def _find_module_files(module: str, directories: Sequence[Path]) -> list[Path]:
    """Return the files that importing `module` from `directories` executes, outermost package first."""
    paths = []
    search_path = [str(directory) for directory in directories]
    for name in module.split("."):
        # Each part is looked up as a top-level name, since a dotted one needs its parent to be imported.
        spec = PathFinder.find_spec(name, search_path) if name else None
        if spec is None:
            break
        if spec.has_location and spec.origin:
            paths.append(Path(spec.origin))
        search_path = [str(Path(directory, name)) for directory in search_path]
    return paths


def _find_imported_files(path: Path, root: Path) -> Iterator[Path]:
    """Yield the files under `root` that the import statements in the file at `path` name."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # Importing the file reports the error.
    for node in ast.walk(tree):
        directory, modules = root, []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module}.{alias.name}" if node.module else alias.name for alias in node.names]
            if 0 < node.level <= len(path.parents):
                directory = path.parents[node.level - 1]
        for module in modules:
            if directory != root or module.partition(".")[0] not in FIXED_PACKAGES:
                yield from _find_module_files(module, [directory])
