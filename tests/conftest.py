import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Set before JAX starts, and inherited by subprocesses. Two devices put sharding under test on any machine.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(ROOT / ".pytest_cache" / "jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
# Tests are mostly compilation, of programs that then run for a moment.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=1 --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    " --xla_cpu_parallel_codegen_split_count=1"  # The test workers already occupy every core.
)
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
TRUST_DIRECTORY = tempfile.TemporaryDirectory(prefix="reticent-trust-")
os.environ["RETICENT_TRUST_DIRECTORY"] = TRUST_DIRECTORY.name
gc.set_threshold(100_000)  # As the command line does.
# A shell's background jobs ignore Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    default = ROOT / "tests" / "conformance" / "traces"
    parser.addoption("--traces", type=Path, default=default, help="Directory of recorded traces to replay.")
    parser.addoption("--kills", type=int, default=2, help="Number of SIGKILLs in the crash test.")
    parser.addoption("--slow", action="store_true", help="Also run the tests that take minutes or hours.")
    parser.addoption("--networks", type=Path, help="Directory of the public SUMO networks, gzipped.")


def pytest_unconfigure():
    TRUST_DIRECTORY.cleanup()


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture
def networks(request):
    return request.config.getoption("--networks") or pytest.skip("needs --networks")


@pytest.fixture
def rng():
    import numpy as np

    return np.random.default_rng(0)


@pytest.fixture
def careful_compiler():
    """For tests that run for longer than they compile."""
    import jax

    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
