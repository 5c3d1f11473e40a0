"""Commands in processes of their own, each with a given compilation cache."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any


def start_process(arguments: list[Any], cache: str, **options: Any) -> subprocess.Popen:
    environment = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL, **options)


def format_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def get_peak_megabytes(process: subprocess.Popen) -> int:
    """Return the peak so far, or 0 after exit. `ru_maxrss` would count this process's memory too."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) // 1024 if match else 0
