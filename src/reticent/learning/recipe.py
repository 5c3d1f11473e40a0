"""What a method gives the trainer: networks, auxiliary losses, a cost objective and optimisers."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from reticent.agents.budget import AbstractBudgetConditioned, map_budget_modules
from reticent.agents.heads import Categorical, DiagonalGaussian
from reticent.agents.normalization import RunningMeanStd
from reticent.agents.policy import Policy, PolicyOutput, PolicyState, StageSamples
from reticent.agents.routers import EdgeValues
from reticent.agents.stage import Cue, Features
from reticent.learning.batch import Batch
from reticent.learning.costs import AbstractCostRule, NoCost
from reticent.learning.critics import Critic

MAX_GRADIENT_NORM = 10.0
"""The global norm at which gradients are clipped. A lower one would underweight rare, large penalties."""
ADAM_EPSILON = 1e-6


@dataclass(frozen=True)
class PolicyReplay:
    """Reruns `policy` over the steps of `batch`, from the recurrent state `initial_state`, under `cue`."""

    policy: Policy
    initial_state: PolicyState
    batch: Batch
    cue: Cue

    def __call__(self, samples: StageSamples) -> PolicyOutput:
        """Replay the steps with the routers' `samples`."""
        return self.policy(self.initial_state, self.batch.actor_input, self.cue, self.batch.noise, samples)[1]

    def with_edge_mask(self, edge_mask: EdgeValues) -> PolicyOutput:
        """Replay the steps with `edge_mask` in place of the last array of the first stage's samples."""
        return self(
            eqx.tree_at(lambda samples: jax.tree.leaves(samples[0])[-1], self.batch.samples, edge_mask)
        )

    def compute_actions(self, features: Features) -> Categorical | DiagonalGaussian:
        """Return the action distribution if the first stage had output `features`."""
        batch = self.batch
        _, output = self.policy.run_stages(
            1, features, self.initial_state, batch.actor_input, self.cue, batch.noise, batch.samples
        )
        return output.actions


class AbstractAuxiliary(eqx.Module):
    """An auxiliary loss that is added to PPO's. Its array fields are trainable parameters."""

    @abc.abstractmethod
    def __call__(
        self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay
    ) -> Float[Array, "time env agent"]:
        """Return the loss of each agent-step. The trainer averages it over active agents.

        Args:
            policy_output: The current policy's output on `batch`.
            batch: One microbatch.
            replay: Computes counterfactual outputs on the same steps.
        """


class Networks(eqx.Module):
    """All trainable parameters, with the non-trainable buffers that belong to them.

    Attributes:
        policy: The actors.
        critics: The value functions, by name. One must be named "reward".
        auxiliaries: The auxiliary losses, by name.
    """

    policy: Policy
    critics: dict[str, Critic]
    auxiliaries: dict[str, AbstractAuxiliary] = eqx.field(default_factory=dict)


def make_adam(learning_rate: Array, progress: Array) -> optax.GradientTransformation:
    """Return Adam with gradient clipping. `learning_rate` decays linearly to 0 as `progress` goes to 1."""
    return optax.chain(
        optax.clip_by_global_norm(MAX_GRADIENT_NORM),
        optax.adam(learning_rate * (1 - progress), eps=ADAM_EPSILON),
    )


@dataclass(frozen=True)
class ParamGroup:
    """Parameters with their own optimiser.

    Attributes:
        where: Selects the group's nodes from the networks, as in `eqx.tree_at`.
        make_optimizer: Builds the optimiser from the initial learning rate and the progress, from 0 to 1.
    """

    where: Callable[[Networks], PyTree]
    make_optimizer: Callable[[Array, Array], optax.GradientTransformation] = make_adam


@dataclass(frozen=True)
class Recipe:
    """The specification of a method.

    Attributes:
        networks: The initial networks.
        rule: The cost objective.
        groups: Extra parameter groups. By default the critics form one group, and all else another. A
            parameter belongs to the last group that selects it.
    """

    networks: Networks
    rule: AbstractCostRule = field(default_factory=NoCost)
    groups: tuple[ParamGroup, ...] = ()

    def make_optimizer(self, learning_rate: Array, progress: Array) -> optax.GradientTransformation:
        """Build the optimiser of all parameter groups. It never changes a non-trainable buffer.

        Args:
            learning_rate: The initial learning rate.
            progress: The fraction of training that is complete.
        """
        groups = (
            ParamGroup(lambda networks: networks),
            ParamGroup(lambda networks: networks.critics),
            *self.groups,
        )
        labels = self.networks
        for index, group in enumerate(groups):
            labels = eqx.tree_at(group.where, labels, _fill_leaves(group.where(labels), index))
        # One flat vector per group: a few large operations instead of many small ones per layer.
        optimizers = {
            index: optax.flatten(groups[index].make_optimizer(learning_rate, progress))
            for index in sorted(set(jax.tree.leaves(labels)))
        }
        return _freeze_buffers(optax.partition(optimizers, labels))


def _fill_leaves(tree: PyTree, label: int) -> PyTree:
    return jax.tree.map(lambda _: label, tree)


def _freeze_buffers(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Hide the buffers' values from `optimizer`, and zero their updates.

    Buffers have zero gradients, but weight decay would still shrink them, and their values would enter any
    norm over a group. `optax.masked` would change the shape of the optimiser state in checkpoints.
    """

    def update(
        gradients: Networks, opt_state: optax.OptState, networks: Networks | None = None
    ) -> tuple[Networks, optax.OptState]:
        updates, opt_state = optimizer.update(gradients, opt_state, _zero_buffers(networks))
        return _zero_buffers(updates), opt_state

    return optax.GradientTransformation(optimizer.init, update)


def _zero_buffers(tree: PyTree) -> PyTree:
    """Zero the non-trainable buffers in `tree`: normaliser statistics and budget logit offsets."""

    def is_statistics(node: PyTree) -> bool:
        return isinstance(node, RunningMeanStd)

    def zero_statistics(node: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, node) if is_statistics(node) else node

    def zero_offsets(module: AbstractBudgetConditioned) -> AbstractBudgetConditioned:
        return eqx.tree_at(lambda node: node.logit_offsets, module, replace_fn=jnp.zeros_like)

    return map_budget_modules(zero_offsets, jax.tree.map(zero_statistics, tree, is_leaf=is_statistics))
