"""Time every task, method and command, at the default size and at ten times it. Use an idle machine.

python benchmarks/everything [PATTERN ...]

The cases whose names match, or else all, are measured into `results/everything.json` and `docs/timings.md`.
"""

import json
import re
import sys
from pathlib import Path

import commands
import training

from reticent.reports.tables import format_markdown

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "results" / "everything.json", ROOT / "docs" / "timings.md"

results, page = json.loads(RESULTS.read_text()), PAGE.read_text().partition("\n## Training\n")[0]
for heading, cases in (("Training", training.list_cases()), ("Commands", commands.list_cases())):
    for name, measure in cases.items():
        if any(re.search(pattern, name) for pattern in sys.argv[1:] or [""]):
            results[name] = measure()
            print(name, results[name], flush=True)
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    page += f"\n## {heading}\n\n" + format_markdown(
        [{"Case": name} | results.get(name, {}) for name in cases]
    )
PAGE.write_text(page)
