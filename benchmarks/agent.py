"""The time of one exported agent's step in onnxruntime, on one thread.

python benchmarks/agent.py RUN
"""

import sys
import tempfile
import time

import numpy as np
import onnxruntime

import reticent

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
with tempfile.TemporaryDirectory() as directory:
    manifest = reticent.export(sys.argv[1], out=directory)
    calls = manifest["calls"]
    models = [onnxruntime.InferenceSession(f"{directory}/{call['file']}", options) for call in calls]
values = {name: np.ones(value["shape"], value["dtype"]) for name, value in manifest["values"].items()}
seconds = []
for _ in range(5000):
    start_time = time.perf_counter()
    for call, model in zip(calls, models, strict=True):
        outputs = model.run(call["outputs"], {name: values[name] for name in call["inputs"]})
        values |= zip(call["outputs"], outputs, strict=True)
    seconds.append(time.perf_counter() - start_time)
print(f"Median {1e6 * np.median(seconds):.0f} microseconds a step, in {len(calls)} calls.")
