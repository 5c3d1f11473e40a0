"""The main memory that this process may use. This module imports no JAX."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

WORKER_COUNT_VARIABLE = "RETICENT_WORKER_COUNT"
"""The environment variable in which a study tells a worker how many workers share its machine."""
CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_DIRECTORY = Path("/proc/self")


@dataclass(frozen=True)
class MemoryLimit:
    """A number of available bytes. `source` completes the phrase "1 GiB are available ..."."""

    byte_count: int
    source: str


def get_host_memory_limit() -> MemoryLimit:
    """Return the lowest limit: this worker's share of the machine or its cgroup, or the address space."""
    physical_bytes = (
        [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")] if hasattr(os, "sysconf") else []
    )
    total_bytes = min(physical_bytes + _read_cgroup_limits(), default=sys.maxsize)
    worker_count = int(os.environ.get(WORKER_COUNT_VARIABLE, 1))
    if worker_count > 1:
        source = f"to each of {worker_count} workers (fewer --workers get more)"
        limit = MemoryLimit(total_bytes // worker_count, source)
    else:
        limit = MemoryLimit(total_bytes, "on this machine")
    address_space_bytes = _get_free_address_space()
    if address_space_bytes is not None and address_space_bytes < limit.byte_count:
        return MemoryLimit(address_space_bytes, "under the address-space limit (ulimit -v)")
    return limit


def _read_cgroup_limits() -> list[int]:
    """Return the limits of this process's cgroup and its ancestors. Slurm and containers set them."""
    paths = [CGROUP_ROOT / "memory.max", CGROUP_ROOT / "memory" / "memory.limit_in_bytes"]
    with contextlib.suppress(OSError):
        for line in (PROCESS_DIRECTORY / "cgroup").read_text().splitlines():
            _, controllers, group_name = line.split(":", 2)
            group = Path(group_name.lstrip("/"))
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
            paths += [
                CGROUP_ROOT / controllers / ancestor / file_name for ancestor in (group, *group.parents)
            ]
    limits = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):  # An unlimited group holds "max".
            limits.append(int(path.read_text()))
    return limits


def _get_free_address_space() -> int | None:
    """Return the bytes that this process can still map, or None if there is no limit."""
    if sys.platform != "linux":
        return None
    import resource

    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit_bytes == resource.RLIM_INFINITY:
        return None
    mapped_page_count = int((PROCESS_DIRECTORY / "statm").read_text().split()[0])
    return max(limit_bytes - mapped_page_count * resource.getpagesize(), 0)
