import subprocess
import sys
from types import SimpleNamespace

import pytest

from reticent.runs import compilation_cache

MIN_TIME, MAX_SIZE = "jax_persistent_cache_min_compile_time_secs", "jax_compilation_cache_max_size"


def configure_with(monkeypatch, cache_directory, user_values):
    """Return JAX's settings after configuration, without changing those of this process."""
    values = {"jax_compilation_cache_dir": None, MIN_TIME: 1.0, MAX_SIZE: -1} | user_values
    config = SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(compilation_cache, "jax", SimpleNamespace(config=config))
    monkeypatch.setattr(compilation_cache.platformdirs, "user_cache_path", lambda name: cache_directory)
    compilation_cache.configure_compilation_cache()
    return values[MIN_TIME], values[MAX_SIZE]


def test_default_cache_has_a_size_limit_and_user_settings_are_kept(monkeypatch, tmp_path):
    monkeypatch.delenv(MIN_TIME.upper())
    assert configure_with(monkeypatch, tmp_path, {}) == (0.2, 2**30)
    assert configure_with(monkeypatch, tmp_path, {MIN_TIME: 5.0, MAX_SIZE: 100}) == (5.0, 100)
    assert configure_with(monkeypatch, tmp_path, {"jax_compilation_cache_dir": str(tmp_path)}) == (1.0, -1)
    monkeypatch.setenv(MIN_TIME.upper(), "1")
    assert configure_with(monkeypatch, tmp_path, {}) == (1.0, 2**30)


def test_only_truncated_entries_are_removed(tmp_path):
    entry = pytest.importorskip("compression.zstd").compress(bytes(range(256)) * 100)
    compilation_cache.remove_truncated_entries(tmp_path)
    contents = {"whole-cache": entry, "other-cache": b"another format", "notes": b""}
    contents |= {"half-cache": entry[: len(entry) // 2], "half-atime": bytes(8), "empty-cache": b""}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)

    compilation_cache.remove_truncated_entries(tmp_path)

    assert {path.name for path in tmp_path.glob("[!.]*")} == {"whole-cache", "other-cache", "notes"}


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs compression.zstd")
def test_truncated_entry_is_written_again_without_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(MIN_TIME.upper(), "0")
    script = "from reticent.runs.resources import configure_jax, jax; configure_jax(); jax.numpy.sin(1.0)"
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    subprocess.run(command, check=True)
    [path] = tmp_path.glob("jit_sin-*-cache")
    path.write_bytes(path.read_bytes()[:100])

    subprocess.run(command, check=True)

    assert path.stat().st_size > 100
