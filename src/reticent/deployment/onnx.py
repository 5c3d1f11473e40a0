"""Writes an exported agent as ONNX models and their manifest."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from reticent.deployment import wire
from reticent.deployment.agent import ExportedAgent
from reticent.deployment.jaxpr_simplify import ExportedFunction
from reticent.errors import wrap_write_errors
from reticent.files import write_atomic, write_json

OPSET = 21
PATCHED_PACKAGES = "jax", "equinox", "flax"


def write_onnx_models(agent: ExportedAgent, output_directory: Path) -> dict[str, Any]:
    """Write one model for each call of `agent`, `manifest.json` and `wire.py` to `output_directory`.

    Returns:
        The manifest, with the directory under "out".
    """
    with _restore_patched_modules():
        models = {f"{name}.onnx": _convert_to_onnx(name, call) for name, call in agent.calls.items()}
    with wrap_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    for file_name, model in models.items():
        write_atomic(output_directory / file_name, model)
    write_atomic(output_directory / "wire.py", Path(wire.__file__).read_bytes())
    write_json(output_directory / "manifest.json", agent.manifest)
    return agent.manifest | {"out": str(output_directory)}


@contextlib.contextmanager
def _restore_patched_modules() -> Iterator[None]:
    """On exit, restore every attribute of the imported modules of `PATCHED_PACKAGES` that jax2onnx replaced.

    Importing its plugins permanently replaces functions such as `jnp.cumsum` with incompatible ones.
    """
    snapshots = [
        (vars(module), dict(vars(module)))
        for name, module in list(sys.modules.items())
        if module is not None and name.partition(".")[0] in PATCHED_PACKAGES
    ]
    try:
        yield
    finally:
        for namespace, originals in snapshots:
            for name, original in originals.items():
                current = namespace.get(name)
                if current is not original and str(getattr(current, "__module__", "")).startswith("jax2onnx"):
                    namespace[name] = original


def _convert_to_onnx(name: str, call: ExportedFunction) -> bytes:
    """Return `call` as a serialized ONNX model named `name`."""
    from jax2onnx import to_onnx

    model = to_onnx(
        call.function,
        [jax.ShapeDtypeStruct(template.shape, template.dtype) for template in call.input_templates.values()],
        model_name=name,
        opset=OPSET,
        input_names=list(call.input_templates),
        output_names=call.output_names,
    )
    # onnxruntime would warn about each constant that the converter leaves unused.
    used_names = {input_name for node in model.graph.node for input_name in node.input} | set(
        call.output_names
    )
    unused_constants = [constant for constant in model.graph.initializer if constant.name not in used_names]
    for constant in unused_constants:
        model.graph.initializer.remove(constant)
    return model.SerializeToString()
