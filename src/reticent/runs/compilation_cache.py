"""JAX's persistent compilation cache: its default settings, and the removal of truncated entries."""

import contextlib
import os
import sys
import time
from pathlib import Path

import jax
import platformdirs

MAX_CACHE_BYTES = 2**30
DEFAULT_SETTINGS = {
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.2),
    "jax_compilation_cache_max_size": (-1, MAX_CACHE_BYTES),
}
"""JAX's default and its replacement, by setting name."""
VERIFIED_MARKER_FILE = ".reticent-verified"
"""Entries that have not changed since this file's modification time are complete."""
TIMESTAMP_RESOLUTION_SECONDS = 2
ZSTD_FRAME_PREFIX = b"\x28\xb5\x2f\xfd"


def configure_compilation_cache() -> None:
    """Enable a cache of limited size, and remove its truncated entries. The user's own settings are kept.

    A directory that the user chose gets no size limit, because it may hold other programs' entries.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("reticent")))
        for name, (jax_default, value) in DEFAULT_SETTINGS.items():
            if name.upper() not in os.environ and jax.config.values[name] == jax_default:
                jax.config.update(name, value)
    if cache_directory := jax.config.values["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):  # The directory may be absent, read-only or remote.
            remove_truncated_entries(Path(cache_directory))


def remove_truncated_entries(cache_directory: Path) -> None:
    """Delete the incomplete entries of `cache_directory`, among those that changed since the last call.

    JAX does not write an entry atomically, and never replaces one. After a kill or a full disk, it would
    warn and compile again in every later process.
    """
    marker_path = cache_directory / VERIFIED_MARKER_FILE
    previous_time = marker_path.stat().st_mtime if marker_path.exists() else 0
    verified_time = time.time() - TIMESTAMP_RESOLUTION_SECONDS
    for path in cache_directory.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):  # Another process may evict it.
            if path.stat().st_ctime >= previous_time and _is_truncated(path.read_bytes()):
                path.unlink()
                path.with_name(path.name.removesuffix("-cache") + "-atime").unlink()
    marker_path.touch()
    os.utime(marker_path, (verified_time, verified_time))


def _is_truncated(content: bytes) -> bool:
    """Return whether `content` is an incomplete Zstandard frame, JAX's format from Python 3.14."""
    if sys.version_info >= (3, 14) and content.startswith(ZSTD_FRAME_PREFIX):
        from compression import zstd

        try:
            zstd.decompress(content)
        except zstd.ZstdError:
            return True
    return ZSTD_FRAME_PREFIX.startswith(content)
