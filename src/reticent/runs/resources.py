"""The machine's resources: JAX's devices, precision and compilation cache, and the heap."""

import ctypes
import functools
import os
import platform
import warnings

import jax
import loky

from reticent.errors import UsageError
from reticent.runs.compilation_cache import configure_compilation_cache

MAX_CPU_DEVICES = 16


@functools.cache
def configure_jax() -> None:
    """Enable the persistent compilation cache and one CPU device per core, unless the user has set them."""
    configure_compilation_cache()
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in xla_flags:
        return
    core_count = loky.cpu_count()  # Honors the CPU affinity and the cgroup quota.
    try:
        jax.config.update("jax_num_cpu_devices", min(core_count, MAX_CPU_DEVICES))
    except RuntimeError:
        if jax.default_backend() == "cpu" and core_count > 1:
            warnings.warn(
                "JAX was already running, with one CPU device. To use every core, "
                f"set JAX_NUM_CPU_DEVICES={core_count} before Python starts.",
                stacklevel=1,
            )


def require_32_bit_mode() -> None:
    """Raise `UsageError` if JAX defaults to 64-bit types. The trainer and its checkpoints use 32 bits."""
    if jax.config.values["jax_enable_x64"]:
        raise UsageError(
            "jax_enable_x64 is on, and reticent computes in 32 bits. Unset JAX_ENABLE_X64, or remove "
            'jax.config.update("jax_enable_x64", True) from your program and your task.'
        )


def release_freed_memory() -> None:
    """Return freed heap memory to the system. glibc would keep the compiler's hundreds of megabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
