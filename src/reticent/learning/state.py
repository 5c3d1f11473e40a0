"""The state of a training run."""

import dataclasses

import equinox as eqx
import optax
from jaxtyping import Array, Float, Int

from reticent.config.training import TrainingSettings
from reticent.learning.costs import AbstractCostRule
from reticent.learning.entropy import EntropyController, add_noise_penalty
from reticent.learning.hyperparameters import Hyperparameters
from reticent.learning.recipe import Networks
from reticent.learning.reward_centering import RewardCentering
from reticent.learning.rollout import Rollout, RolloutState
from reticent.learning.schedule import AdaptiveSchedule
from reticent.learning.step_size import StepSizeController


class TrainState(eqx.Module):
    """Everything that is needed to resume training. This is what a checkpoint holds.

    Attributes:
        networks: The actors, critics and auxiliary losses.
        opt_state: The optimiser's state.
        cost_objective: The cost objective, with its state.
        rollout_state: The state of the environments and the policy's recurrent state.
        seed: The run's seed. All random keys derive from it and `update_count`.
        update_count: Number of completed updates.
        reward_centering: None under `learner_version` 1.
        entropy_controller: None unless `entropy` is "auto" and the actions are discrete.
        schedule: None unless `max_steps` is set.
        step_size_controller: None unless `max_kl` is set.
    """

    networks: Networks
    opt_state: optax.OptState
    cost_objective: AbstractCostRule
    rollout_state: RolloutState
    seed: Int[Array, ""]
    update_count: Int[Array, ""]
    reward_centering: RewardCentering | None = None
    entropy_controller: EntropyController | None = None
    schedule: AdaptiveSchedule | None = None
    step_size_controller: StepSizeController | None = None

    def get_progress(self, hyperparameters: Hyperparameters) -> Float[Array, ""]:
        """Return the progress of the annealing, from 0 to 1."""
        return (self.schedule or hyperparameters).get_progress(self.update_count)

    def apply_controllers(
        self, hyperparameters: Hyperparameters, settings: TrainingSettings
    ) -> Hyperparameters:
        """Return `hyperparameters` with the entropy coefficient and learning rate of the next update."""
        if self.entropy_controller is not None:
            hyperparameters = dataclasses.replace(hyperparameters, entropy_coef=self.entropy_controller.coef)
        elif settings.entropy == "auto":
            hyperparameters = add_noise_penalty(hyperparameters, self.get_progress(hyperparameters))
        if self.step_size_controller is not None:
            learning_rate = hyperparameters.learning_rate * self.step_size_controller.scale
            hyperparameters = dataclasses.replace(hyperparameters, learning_rate=learning_rate)
        return hyperparameters

    def update_reward_centering(self, rollout: Rollout) -> RewardCentering | None:
        """Return `reward_centering` after the `rollout` that was collected from this state."""
        if self.reward_centering is None:
            return None
        return self.reward_centering.update(rollout, self.update_count == 0)
