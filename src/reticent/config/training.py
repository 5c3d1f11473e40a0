"""Settings that every run has. Presets replace these defaults for some tasks and methods."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

from reticent.config.fields import Settings, path_field, scalar_field
from reticent.errors import UsageError, require_extra

MAX_INT32 = 2**31 - 1
MAX_STEPS = 10**12

network_field = partial(scalar_field, topic="network")
ppo_field = partial(scalar_field, topic="PPO")


@dataclass(frozen=True)
class TrainingSettings(Settings):
    """The training schedule, the network architecture and PPO's hyperparameters."""

    topic = "training"

    seed: int = scalar_field(0, "Seed of all random numbers.", 0, MAX_INT32)
    steps: int = scalar_field(1_000_000, "Environment steps, rounded up to whole updates.", 1, MAX_STEPS)
    max_steps: int = scalar_field(
        0, "Train past steps while the return improves, up to this limit. 0 trains for steps.", 0, MAX_STEPS
    )
    envs: int = scalar_field(128, "Number of parallel environments.", 1, 2**16)
    rollout: int = scalar_field(40, "Rollout length: steps of each environment per update.", 1, 10_000)
    epochs: int = ppo_field(1, "Epochs over each rollout.", 1, 100)
    minibatches: int = ppo_field(8, "Minibatches per epoch. Must divide envs.", 1, 1024)
    hidden: int = network_field(64, "Hidden size of the actor, including its GRU.", 1, 4096)
    critic_hidden: int = network_field(64, "Hidden size of the critic.", 1, 4096)
    memory: Literal["mingru", "gru", "none"] = network_field(
        "none", "Recurrent cell of the actor. A minGRU comes before its messages, and a GRU after them."
    )
    identity: bool = network_field(False, "Learn embeddings of an agent's index and of each peer's.")
    parameters: Literal["shared", "per-agent"] = network_field("shared", "Parameter sharing between actors.")
    critic: Literal["central", "local"] = network_field(
        "central", "A centralised critic (MAPPO), or one that sees only its own agent's inputs (IPPO)."
    )
    critic_hops: int = network_field(
        0, "A critic also sees the observations within this many hops, whatever the actor hears.", 0, 30
    )
    credit: Literal["own", "neighbourhood", "team"] = ppo_field(
        "team", "Credit assignment: whose reward an agent learns from."
    )
    neighbour_weight: float = ppo_field(0.8, "Spatial discount per hop, under neighbourhood credit.")
    standardise: bool = network_field(True, "Normalise observations by their running mean and variance.")
    standardise_features: bool = network_field(False, "Normalise the task's links and hints likewise.")
    learning_rate: float = ppo_field(2e-3, "Adam's initial learning rate. It decays linearly to 0.", 1e-8, 1)
    orthogonalize: bool = ppo_field(False, "Orthogonalise Adam's step on each weight matrix, as in Muon.")
    entropy: float | Literal["auto"] = ppo_field(
        0.01, "Initial entropy coefficient. It decays quadratically. 'auto' tracks a target entropy.", 0, 10
    )
    entropy_kept: float = ppo_field(0.0, "Floor of the entropy coefficient, as a fraction of its start.")
    log_barrier: float = ppo_field(
        0.0, "Initial coefficient of a bonus on the mean log-probability of the legal discrete actions."
    )
    discount: float = ppo_field(0.95, "Discount factor, gamma.")
    gae_lambda: float = ppo_field(0.7, "Lambda of generalised advantage estimation (GAE).")
    advantage_floor: float = ppo_field(
        0.0, "Advantages below this fraction of the returns' standard deviation are not scaled up.", 0, 10
    )
    clip: float = ppo_field(0.2, "PPO's clip range for the probability ratio, epsilon.", 0.001, 1)
    value_clip: float = ppo_field(0.0, "Clip range of a normalised value's change. 0 disables it.", 0, 10)
    kl_stop: float = ppo_field(0.0, "Target KL at which a policy update stops early. 0 disables it.", 0, 10)
    max_kl: float = ppo_field(
        0.0, "Lower the learning rate while an update's KL divergence exceeds this. 0 disables it.", 0, 10
    )
    learner_version: int = ppo_field(
        1, "Version of the learning algorithm. A new run uses 2. A stored run keeps its own.", 1, 2
    )
    start_from: str = path_field("A run to fine-tune. It also sets the task, method and network sizes.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.envs % self.minibatches:
            raise UsageError(
                f"minibatches ({self.minibatches}) must divide envs ({self.envs}), "
                "because a minibatch is a set of whole environments."
            )
        if 0 < self.max_steps < self.steps:
            raise UsageError(f"max_steps ({self.max_steps:,}) must be 0, or at least steps ({self.steps:,}).")
        if self.max_update_count > MAX_INT32:
            name, value = ("max_steps", self.max_steps) if self.max_steps else ("steps", self.steps)
            raise UsageError(f"{name}={value:,} needs too many updates. Raise envs or rollout.")

    @property
    def batch_size(self) -> int:
        """Environment steps per update."""
        return self.envs * self.rollout

    @property
    def update_count(self) -> int:
        """Number of PPO updates in the run, or their minimum under `max_steps`."""
        return math.ceil(self.steps / self.batch_size)

    @property
    def max_update_count(self) -> int:
        """The limit on the number of PPO updates."""
        return math.ceil(max(self.steps, self.max_steps) / self.batch_size)


@dataclass(frozen=True)
class EvaluationSettings(Settings):
    """How a trained policy is evaluated."""

    topic = "evaluation"

    episodes: int = scalar_field(2000, "Number of evaluation episodes.", 2, 1_000_000)
    actions: Literal["sampled", "greedy"] = scalar_field("sampled", "Action selection in evaluation.")


@dataclass(frozen=True)
class CheckpointSettings(Settings):
    """Checkpoints and logs. These settings do not affect results."""

    topic = "logging"

    save_every: float = scalar_field(15.0, "Seconds between checkpoints.", 0, 86_400)
    wandb: bool = scalar_field(False, "Also log to Weights & Biases.")
    tensorboard: bool = scalar_field(False, "Also write TensorBoard logs to the run directory.")

    def require_extras(self) -> None:
        """Raise `UsageError` unless the library of each enabled logger is installed."""
        for name in "tensorboard", "wandb":
            if getattr(self, name):
                require_extra(name, name)
