"""File I/O that raises `UsageError` on failure: TOML and JSON, atomic writes, directory checks and locks."""

import contextlib
import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from reticent.errors import UsageError, wrap_write_errors

PathLike = str | os.PathLike[str]

LOCK_FILE = ".lock"


def expand_path(path: PathLike) -> Path:
    """Return `path` as a `Path`, with a leading `~` expanded."""
    return Path(path).expanduser()


@contextlib.contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert an error in reading `path`, or in parsing its content, to `UsageError`."""
    try:
        yield
    except OSError as error:
        raise _make_read_error(path, error) from error
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error!r}.") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, which may start with a byte order mark."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise _make_read_error(path, error) from error
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}.") from error


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`."""
    with wrap_read_errors(path):
        return json.loads(path.read_bytes())


def write_json(path: Path, content: Mapping[str, object], indent: int | None = 2) -> None:
    """Write `content` to `path` as JSON, atomically. With `indent=None` it takes a single line."""
    text = json.dumps(content, indent=indent) + "\n"
    write_atomic(path, text.encode())


def write_atomic(path: Path, content: bytes, *, concurrent: bool = False) -> None:
    """Replace the file at `path` with `content`. On failure, the previous file is left unchanged.

    Args:
        path: The destination, in an existing directory.
        content: The complete new content.
        concurrent: Whether several processes may write `path` at once. Each then uses its own temporary
            file. Otherwise the name is fixed, so the next write reuses what a killed process left behind.
    """
    suffix = f"{os.getpid()}.partial" if concurrent else "partial"
    temporary_path = path.with_name(f".{path.name}.{suffix}")
    with wrap_write_errors(path):
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def require_empty_directory(path: Path) -> None:
    """Raise `UsageError` unless `path` does not exist or is an empty directory.

    Lock files and temporary files are ignored: a process killed while creating the directory leaves them.
    """
    with wrap_write_errors(path):
        if not path.exists():
            return
        entries = list(path.iterdir()) if path.is_dir() else [path]
    if any(entry.name != LOCK_FILE and not entry.match(".*.partial") for entry in entries):
        raise UsageError(f"{path} is not an empty directory. Choose another --out.")


def require_writable(path: Path) -> None:
    """Raise `UsageError` unless the directory `path` is writable or can be created.

    It creates nothing, so it can run before a long compilation.
    """
    with wrap_write_errors(path):
        ancestor = next(candidate for candidate in (path, *path.parents) if candidate.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise UsageError(f"Cannot write {path}: {ancestor.absolute()} is not a writable directory.")


@contextlib.contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the directory `path`. The system releases it if the process dies."""
    lock = filelock.FileLock(path / LOCK_FILE, blocking=False)
    with wrap_write_errors(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another process is working in {path}. Stop it, or wait for it.") from None
    try:
        yield
    finally:
        lock.release()


def _make_read_error(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}.")
