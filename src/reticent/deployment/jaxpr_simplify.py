"""Reduces a traced function to few and simple operations, whose number dominates one agent's latency."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

RESHAPE_PRIMITIVES = {"reshape", "broadcast_in_dim", "stop_gradient"}
"""They leave the values and their order unchanged, unless they change the size or permute axes."""
ELEMENTWISE_PRIMITIVES = {
    *("add", "sub", "mul", "div", "max", "min", "neg", "exp", "log", "tanh", "logistic"),
    *("and", "or", "not", "eq", "ne", "gt", "ge", "lt", "le", "select_n", "convert_element_type"),
}

type Shape = tuple[int, ...]
type Atom = core.Var | core.Literal


@dataclass(frozen=True)
class ExportedFunction:
    """A function of only those inputs that its outputs depend on.

    Attributes:
        input_templates: Zeros with the shape and dtype of each input, by name and in argument order.
        output_names: The names of the outputs, in order.
        function: Maps positional inputs to a list of outputs.
    """

    input_templates: dict[str, np.ndarray]
    output_names: list[str]
    function: Callable[..., list[Array]]


def extract_function(
    function: Callable[[dict[str, Array]], dict[str, Array]],
    input_templates: dict[str, np.ndarray],
    output_names: list[str],
) -> ExportedFunction:
    """Trace the part of a function that computes some of its outputs, and simplify it.

    Dead code is eliminated, calls are inlined, products become matrix products, and a value is reshaped
    only where an operation needs it.

    Args:
        function: Maps named inputs to named outputs.
        input_templates: An example of each input.
        output_names: The outputs to keep.
    """

    def compute_outputs(*inputs: Array) -> list[Array]:
        outputs = function(dict(zip(input_templates, inputs, strict=True)))
        return [outputs[name] for name in output_names]

    # Without jit, a scan over one step is traced as straight-line code.
    with jax.disable_jit():
        traced = jax.make_jaxpr(compute_outputs)(*input_templates.values())
    output_mask = [True] * len(output_names)
    live_templates = dict(itertools.compress(input_templates.items(), _get_input_mask(traced, output_mask)))

    def compute_simplified_outputs(*live_inputs: Array) -> list[Array]:
        outputs = _eval_jaxpr(traced, live_inputs, output_mask)
        return [
            jnp.reshape(output, _get_shape(atom))
            for output, atom in zip(outputs, traced.jaxpr.outvars, strict=True)
        ]

    # Trace now, because the ONNX converter patches parts of jax.numpy while it runs.
    simplified = jax.make_jaxpr(compute_simplified_outputs)(*live_templates.values())
    return ExportedFunction(live_templates, output_names, core.jaxpr_as_fun(simplified))


def _find_live_variables(closed_jaxpr: core.ClosedJaxpr, output_mask: Sequence[bool]) -> set[core.Var]:
    """Return the variables of `closed_jaxpr` that the outputs selected by `output_mask` depend on."""
    outputs = itertools.compress(closed_jaxpr.jaxpr.outvars, output_mask)
    live_variables = {atom for atom in outputs if isinstance(atom, core.Var)}
    for equation in reversed(closed_jaxpr.jaxpr.eqns):
        result_mask = [variable in live_variables for variable in equation.outvars]
        if any(result_mask):
            operands = _get_live_operands(equation, result_mask)
            live_variables.update(atom for atom in operands if isinstance(atom, core.Var))
    return live_variables


def _get_input_mask(closed_jaxpr: core.ClosedJaxpr, output_mask: Sequence[bool]) -> list[bool]:
    """Return whether the outputs selected by `output_mask` depend on each input of `closed_jaxpr`."""
    live_variables = _find_live_variables(closed_jaxpr, output_mask)
    return [variable in live_variables for variable in closed_jaxpr.jaxpr.invars]


def _get_live_operands(equation: core.JaxprEqn, result_mask: Sequence[bool]) -> list[Atom]:
    """Return the operands that the results selected by `result_mask` depend on: all, except in a call."""
    callee = equation.params.get("call_jaxpr")
    if callee is None:
        return list(equation.invars)
    return list(itertools.compress(equation.invars, _get_input_mask(callee, result_mask)))


def _eval_jaxpr(
    closed_jaxpr: core.ClosedJaxpr, live_inputs: Sequence[Array], output_mask: Sequence[bool]
) -> list[Array]:
    """Compute the outputs selected by `output_mask` from the `live_inputs` that they depend on.

    Each value has the elements of its variable in row-major order, but may have any shape.
    """
    jaxpr = closed_jaxpr.jaxpr
    live_variables = _find_live_variables(closed_jaxpr, output_mask)
    input_variables = [variable for variable in jaxpr.invars if variable in live_variables]
    values = dict(
        zip([*jaxpr.constvars, *input_variables], [*closed_jaxpr.consts, *live_inputs], strict=True)
    )

    def read_value(atom: Atom) -> Array:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        result_mask = [variable in live_variables for variable in equation.outvars]
        if not any(result_mask):
            continue
        operands = [read_value(atom) for atom in _get_live_operands(equation, result_mask)]
        if (callee := equation.params.get("call_jaxpr")) is not None:
            result_variables = list(itertools.compress(equation.outvars, result_mask))
            results = _eval_jaxpr(callee, operands, result_mask)
        else:
            result_variables = equation.outvars
            results = jax.tree.leaves(_eval_equation(equation, operands))
        values.update(zip(result_variables, results, strict=True))
    return [read_value(atom) for atom in itertools.compress(jaxpr.outvars, output_mask)]


def _eval_equation(equation: core.JaxprEqn, operands: list[Array]) -> Array | list[Array]:
    """Apply a first-order `equation` to `operands` of any shapes, with as few reshapes as possible."""
    name = equation.primitive.name
    shapes = [_get_shape(atom) for atom in equation.invars]
    result_shape = _get_shape(equation.outvars[0])

    if name == "squeeze":
        return operands[0]
    if name in RESHAPE_PRIMITIVES:
        keeps_size = math.prod(result_shape) == math.prod(shapes[0])
        if keeps_size and not equation.params.get("dimensions"):
            return operands[0]
    if name == "dot_general":
        (left_axes, right_axes), (batch_axes, _) = equation.params["dimension_numbers"]
        if len(left_axes) == 1 and all(shapes[0][axis] == 1 for axis in batch_axes):
            left = _reshape_to_matrix(operands[0], shapes[0], left_axes[0], "left")
            right = _reshape_to_matrix(operands[1], shapes[1], right_axes[0], "right")
            return left @ right
    if name in ELEMENTWISE_PRIMITIVES:
        shapes = _choose_elementwise_shapes(operands, shapes, result_shape)

    reshaped_operands = [
        operand if jnp.shape(operand) == shape else jnp.reshape(operand, shape)
        for operand, shape in zip(operands, shapes, strict=True)
    ]
    return equation.primitive.bind(*reshaped_operands, **equation.params)


def _choose_elementwise_shapes(
    operands: list[Array], shapes: list[Shape], result_shape: Shape
) -> list[Shape]:
    """Choose operand shapes that broadcast as `shapes` do and, if possible, need no reshape."""
    if result_shape and all(shape in (result_shape, ()) for shape in shapes):
        # Only scalars are broadcast, so the current shape of one full operand serves for all.
        common_shape = jnp.shape(operands[shapes.index(result_shape)])
        return [common_shape if shape else () for shape in shapes]
    # Omit the axes that have length 1 in the result.
    axis_mask = [length != 1 for length in result_shape]
    return [tuple(itertools.compress(shape, axis_mask)) for shape in shapes]


def _reshape_to_matrix(
    value: Array, shape: Shape, contracted_axis: int, side: Literal["left", "right"]
) -> Array:
    """Reshape `value`, of logical `shape`, to the `side` factor of a product over `contracted_axis`."""
    outer_size = math.prod(shape[:contracted_axis])
    contracted_size = shape[contracted_axis]
    inner_size = math.prod(shape[contracted_axis + 1 :])
    blocks_shape = (outer_size, contracted_size, inner_size)
    if side == "left":
        if inner_size > 1:
            value = jnp.moveaxis(jnp.reshape(value, blocks_shape), 1, -1)
        return jnp.reshape(value, (outer_size * inner_size, contracted_size))
    if outer_size > 1:
        value = jnp.moveaxis(jnp.reshape(value, blocks_shape), 1, 0)
    return jnp.reshape(value, (contracted_size, outer_size * inner_size))


def _get_shape(atom: Atom) -> Shape:
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval.shape
