"""The time of a report on 500 runs. They are the records of both built-in studies, under several names.

python benchmarks/reporting.py
"""

import itertools
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESULTS, RUN_COUNT = Path(__file__).parents[1] / "results", 500

with tempfile.TemporaryDirectory() as directory:
    (records := Path(directory) / "records").mkdir()
    stored_groups = [
        (study, row)
        for study in ("cobe", "acr")
        for row in json.loads((RESULTS / study / "study.json").read_text())["rows"]
        if all((RESULTS / study / "records" / f"{name}.json").exists() for name in row["runs"])
    ]
    rows, count = [], itertools.count()
    for study, row in itertools.islice(itertools.cycle(stored_groups), math.ceil(RUN_COUNT / 3)):
        names = [f"run-{next(count)}" for _ in row["runs"]]
        for old, new in zip(row["runs"], names, strict=True):
            shutil.copy(RESULTS / study / "records" / f"{old}.json", records / f"{new}.json")
        rows.append({"name": f"copy {len(rows)}" if len(rows) >= len(stored_groups) else None, "runs": names})
    (Path(directory) / "study.json").write_text(
        json.dumps({"title": "Many runs", "rows": rows, "failed": {}})
    )
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "reticent", "report", directory], check=True, stdout=subprocess.DEVNULL
    )
    print(f"{next(count)} runs in {time.perf_counter() - start_time:.1f} s")
