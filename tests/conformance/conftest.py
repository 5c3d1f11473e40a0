"""Replay traces of the original simulators. `--traces DIR` selects other traces with the same file names."""

from pathlib import Path

import numpy as np
import pytest

TRACE_NAMES = sorted(path.name for path in (Path(__file__).parent / "traces").glob("*.npz"))


@pytest.fixture
def load_trace(request):
    """Return a function that loads a trace by file name, and skips the test if the file is missing."""
    trace_directory = request.config.getoption("--traces")
    if not any((trace_directory / name).exists() for name in TRACE_NAMES):
        message = f"--traces={trace_directory} contains none of the expected files: {', '.join(TRACE_NAMES)}"
        pytest.fail(message, pytrace=False)

    def load_arrays(name):
        if not (trace_directory / name).exists():
            pytest.skip(f"{trace_directory} does not contain {name}")
        return dict(np.load(trace_directory / name))

    return load_arrays
