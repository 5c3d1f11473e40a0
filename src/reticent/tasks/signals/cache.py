"""The per-user cache of generated and downloaded SUMO files."""

import hashlib
from pathlib import Path

import platformdirs

from reticent.errors import wrap_write_errors
from reticent.files import write_atomic


def make_cache_directory() -> Path:
    """Return the cache directory, creating it if it does not exist."""
    directory = platformdirs.user_cache_path("reticent") / "networks"
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def write_cache_file(text: str, suffix: str) -> str:
    """Store `text` in a file named by its hash and `suffix`, and return the file's path.

    The write is atomic, because other processes may be reading or writing the same file.
    """
    content = text.encode()
    path = make_cache_directory() / (hashlib.sha256(content).hexdigest()[:16] + suffix)
    if not path.exists():
        write_atomic(path, content, concurrent=True)
    return str(path)
