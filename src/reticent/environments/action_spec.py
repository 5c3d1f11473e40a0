"""One agent's action space in another library. It accepts JAX arrays but imports no JAX."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from reticent.errors import TaskError

if TYPE_CHECKING:
    import jax

MAX_DISCRETE_ACTIONS = 4096

CATEGORY_COUNT_ATTRIBUTES = {
    "Discrete": ("n",),
    "MultiDiscrete": ("nvec", "num_categories"),  # Gymnasium's name, then JaxMARL's.
    "MultiBinary": (),
}
"""For each class of discrete space, the attributes that may hold its category counts. The default is 2."""


@dataclass(frozen=True)
class ActionSpec:
    """One agent's action space, with its components flattened.

    Attributes:
        shape: The shape of an action in the original space. For a `Dict` or a `Tuple`, that of a vector of
            all components.
        counts: The number of categories of each discrete component. Empty for a continuous space.
        low: The lower bound of each continuous component, or the first category of each discrete one.
        high: The upper bound of each continuous component.
        subspaces: The members of a `Dict` or a `Tuple`.
        keys: The keys of a `Dict`, in the order of `subspaces`.
    """

    shape: tuple[int, ...]
    counts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    subspaces: tuple["ActionSpec", ...] = ()
    keys: tuple[Hashable, ...] = ()

    @staticmethod
    def from_space(space: Any, agent: Hashable) -> "ActionSpec":
        """Convert the Gymnasium or JaxMARL action `space` of `agent`."""
        # The two libraries have unrelated classes with the same names.
        class_names = {base.__name__ for base in type(space).__mro__}
        if class_names & {"Dict", "Tuple"} and space.spaces:
            spec = _convert_composite_space(space.spaces, agent)
        else:
            spec = _convert_array_space(space, class_names, agent)
        if spec.discrete and spec.size > MAX_DISCRETE_ACTIONS:
            raise TaskError(
                f"{agent} has {spec.size:,} actions, but the maximum is {MAX_DISCRETE_ACTIONS:,}."
            )
        return spec

    @property
    def discrete(self) -> bool:
        return bool(self.counts)

    @property
    def size(self) -> int:
        """The number of combinations of discrete components, or the number of continuous components."""
        return math.prod(self.counts) if self.discrete else len(self.low)

    def decode_action[ArrayT: (np.ndarray, jax.Array)](self, action: ArrayT) -> ArrayT:
        """Convert the policy's `action` to an array of `shape`, with values from the original space.

        A discrete action is a row-major index into the combinations of components. A continuous action is
        mapped linearly from [-1, 1] to each component's bounds, if both are finite, and then clipped.
        """
        if not self.discrete:
            center, scale, low, high = self._continuous_transform
            return (center + scale * action[: self.size]).clip(low, high).reshape(self.shape)
        if not self.shape:
            return action + self.low[0]
        strides = np.array([math.prod(self.counts[index + 1 :]) for index in range(len(self.counts))])
        categories = action // strides % np.array(self.counts)
        return (categories + np.array(self.low)).reshape(self.shape)

    def unflatten_action(self, action: "np.ndarray | jax.Array") -> object:
        """Split the result of `decode_action` into the dict or tuple of a composite space, if this is one."""
        if not self.subspaces:
            return action.reshape(self.shape)
        parts = _split_vector(action, [len(subspace.low) for subspace in self.subspaces])
        values = [spec.unflatten_action(part) for spec, part in zip(self.subspaces, parts, strict=True)]
        return dict(zip(self.keys, values, strict=True)) if self.keys else tuple(values)

    def expand_mask(
        self, mask: Any, agent: Hashable, allow_ambiguous: bool = False
    ) -> "np.ndarray | jax.Array":
        """Convert an environment's action mask to a vector with one entry for each combination.

        Args:
            mask: A dict, tuple or list with one mask per subspace or component; their concatenation; or an
                array with one entry per combination.
            agent: The name in error messages.
            allow_ambiguous: Whether an array that fits both of its forms has one entry per combination.
                Otherwise it is an error.
        """
        if isinstance(mask, Mapping) and self.keys and set(mask) == set(self.keys):
            mask = tuple(mask[key] for key in self.keys)
        if isinstance(mask, Mapping):
            raise self._make_mask_error(agent, f"has the keys {list(mask)}")
        members = self.subspaces or [ActionSpec((), (count,)) for count in self.counts]
        if _is_per_member(mask) and len(mask) == len(members):
            return _combine_masks(
                [spec.expand_mask(part, agent) for spec, part in zip(members, mask, strict=True)]
            )

        vector = mask.ravel() if hasattr(mask, "ravel") else np.ravel(mask)
        is_joint = len(vector) == self.size
        is_concatenated = len(self.counts) > 1 and len(vector) == sum(self.counts)
        if is_joint and is_concatenated and not allow_ambiguous:
            raise TaskError(
                f"The action_mask of {agent} is ambiguous: an array of size {self.size} may hold one mask "
                "per component, or one entry per combination. It must be a tuple of one array per component, "
                f"of sizes {list(self.counts)}. To mask combinations, use Discrete({self.size})."
            )
        if is_joint:
            return vector
        if is_concatenated:
            return _combine_masks(_split_vector(vector, self.counts))
        raise self._make_mask_error(agent, f"has size {len(vector)}")

    def _make_mask_error(self, agent: Hashable, problem: str) -> TaskError:
        expected = f"an array of size {self.size}"
        if len(self.counts) > 1:
            expected = (
                f"a tuple of one array per component, of sizes {list(self.counts)} (for a Dict space, a dict "
                f"with its keys); their concatenation, of size {sum(self.counts)}; or {expected}, with one "
                "entry per combination"
            )
        return TaskError(f"The action_mask of {agent} {problem}. It must be {expected}.")

    @cached_property
    def _continuous_transform(self) -> Float[np.ndarray, "4 component"]:
        """The center, scale, lower bound and upper bound of each component."""
        low, high = np.array([self.low, self.high])
        is_bounded = np.isfinite(low) & np.isfinite(high)
        start = np.where(is_bounded, low, -1)
        end = np.where(is_bounded, high, 1)
        return np.array([(start + end) / 2, (end - start) / 2, low, high], np.float32)


def _convert_array_space(space: Any, class_names: set[str], agent: Hashable) -> ActionSpec:
    shape = tuple(getattr(space, "shape", None) or ())

    def flatten(values: ArrayLike) -> tuple:
        return tuple(np.broadcast_to(values, shape).ravel().tolist())

    if "Box" in class_names and np.issubdtype(space.dtype, np.floating):
        return ActionSpec(shape, low=flatten(space.low), high=flatten(space.high))
    class_name = next((name for name in CATEGORY_COUNT_ATTRIBUTES if name in class_names), None)
    if class_name is None:
        raise TaskError(
            f"The action space of {agent} is {space}. It must be Discrete, MultiDiscrete, MultiBinary, "
            "a Box of floats, or a Dict or Tuple of these."
        )
    attributes = [name for name in CATEGORY_COUNT_ATTRIBUTES[class_name] if hasattr(space, name)]
    counts = flatten(getattr(space, attributes[0]) if attributes else 2)
    return ActionSpec(shape, counts, low=flatten(getattr(space, "start", 0)))


def _convert_composite_space(
    members: Mapping[Hashable, object] | Sequence[object], agent: Hashable
) -> ActionSpec:
    keys = tuple(members) if isinstance(members, Mapping) else ()
    spaces = members.values() if isinstance(members, Mapping) else members
    subspaces = tuple(ActionSpec.from_space(space, agent) for space in spaces)
    if len({subspace.discrete for subspace in subspaces}) > 1:
        raise TaskError(
            f"The action space of {agent} has both discrete and continuous members: {members}. "
            "They must be all discrete or all continuous."
        )
    counts = tuple(count for subspace in subspaces for count in subspace.counts)
    low = tuple(bound for subspace in subspaces for bound in subspace.low)
    high = tuple(bound for subspace in subspaces for bound in subspace.high)
    return ActionSpec((len(low),), counts, low, high, subspaces, keys)


def _is_per_member(mask: object) -> bool:
    """Return whether `mask` is a tuple of masks, or a list of masks that is not a rectangular array."""
    if not isinstance(mask, tuple | list) or not mask:
        return False
    is_nested = isinstance(mask[0], tuple | list | Mapping) or np.ndim(mask[0]) > 0
    return is_nested and (isinstance(mask, tuple) or len({len(part) for part in mask}) > 1)


def _split_vector(vector: "np.ndarray | jax.Array", sizes: Sequence[int]) -> "list[np.ndarray | jax.Array]":
    return [vector[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _combine_masks(masks: "Sequence[np.ndarray | jax.Array]") -> "np.ndarray | jax.Array":
    """Compute the outer product of `masks` in row-major order: a combination needs all of its components."""
    return functools.reduce(lambda joint, mask: (joint[:, None] * mask[None, :]).ravel(), masks)
