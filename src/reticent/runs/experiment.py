"""Building the environment, the method and the trainer that a config describes."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import pkgutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import loky

from reticent.agents.policy import Policy
from reticent.analysis.evaluation import Evaluator, get_default_episode_count
from reticent.analysis.scripted import ScriptedResults, evaluate_scripted_policies
from reticent.compilation import compile_in_background
from reticent.config.run import RunConfig
from reticent.config.task_settings import CustomTaskSettings, TaskSettings
from reticent.config.tasks import TASKS
from reticent.config.training import TrainingSettings
from reticent.environments.base import AbstractVectorEnv, JaxVectorEnv
from reticent.environments.custom import CheckedVectorEnv, make_custom_env
from reticent.learning.recipe import Recipe
from reticent.learning.rollout import LONG_EPISODE_STEPS
from reticent.learning.sharding import RngStream
from reticent.learning.state import TrainState
from reticent.learning.trainer import Trainer
from reticent.methods.catalogue import build_recipe
from reticent.methods.kit import Kit
from reticent.runs.checkpoint import load_checkpoint
from reticent.runs.directory import RunDirectory
from reticent.runs.memory import (
    check_memory,
    estimate_min_bytes,
    estimate_min_update_bytes,
)
from reticent.runs.resources import configure_jax, require_32_bit_mode
from reticent.tasks.base import Continuous

MAX_BASELINE_EPISODES = 128
FINALIZATION_MODULES = "scipy.stats", "reticent.plots.curves", "matplotlib.backends.backend_agg"
"""Slow imports that only the end of a run needs."""


class Experiment:
    """A config's environment and recipe, and the compiled code that all of its seeds and budgets share.

    As a context manager it stops the simulators' processes on exit. They restart when they are needed.

    Args:
        config: The run's settings.
        env: The environment of `config`, if it has been built already.
    """

    def __init__(self, config: RunConfig, env: AbstractVectorEnv | None = None) -> None:
        self.config = config
        self.env = env or make_vector_env(config)
        require_32_bit_mode()
        observation_spec = self.env.get_observation_spec()
        if config.task not in TASKS:
            continuous = isinstance(self.env.action_space, Continuous)
            config.validate_compatibility(continuous, has_link_features=observation_spec.links.shape[-1] > 0)
        agent_count, observation_size = observation_spec.observation.shape[-2:]
        min_bytes = estimate_min_bytes(config.training, agent_count, observation_size)
        check_memory(min_bytes, jax.local_device_count(), config.training, agent_count)
        self.recipe = self._build_recipe(config.training)
        self.compile_seconds = 0.0
        self.memory_fraction = 0.0  # The fraction of the available memory that training needs, from `check`.
        self._task_variants: dict[TaskSettings, Experiment] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for experiment in (self, *self._task_variants.values()):
            experiment.env.close()

    @functools.cached_property
    def trainer(self) -> Trainer:
        return Trainer(self.env, self.recipe, self.config.training)

    @property
    def device_description(self) -> str:
        """The number and kind of the training devices, such as "8 x cpu"."""
        return f"{self.trainer.mesh.size} x {self.trainer.mesh.devices[0].device_kind}"

    @property
    def default_episode_count(self) -> int:
        """The number of episodes at each budget of a frontier, unless the user sets it."""
        return get_default_episode_count(self.env)

    @functools.cached_property
    def scripted_baselines(self) -> ScriptedResults:
        """The scripted policies' results. Empty for a host simulator, where they would take minutes."""
        if self.env.on_host:
            return {}
        episode_count = min(
            MAX_BASELINE_EPISODES, self.config.evaluation.episodes, self.default_episode_count
        )
        return evaluate_scripted_baselines(self.config, self.env, episode_count, seed=0)

    def check(self) -> None:
        """Compile the run. Raise now if the task violates its interface, or if it needs too much memory."""
        self.env.check()
        start_time = time.perf_counter()
        trainer = self.trainer
        sizes = trainer.mesh.size, trainer.settings, self.env.graph.agent_count
        check_memory(estimate_min_update_bytes(trainer), *sizes)
        with compile_in_background(trainer.lower()) as compilation:
            for prepare in self._list_preparations():
                if not compilation.done():
                    prepare()
        self.memory_fraction = check_memory(trainer.estimate_memory_bytes(compilation.result()), *sizes)
        self.compile_seconds = time.perf_counter() - start_time

    def get_evaluator(self, config: RunConfig, episode_count: int, stream: RngStream) -> Evaluator:
        """Return an evaluator of `episode_count` episodes from `stream`, with `config`'s `actions`."""
        return Evaluator(self.env, episode_count, config.evaluation.actions == "greedy", stream)

    def make_initial_state(self, seed: int, from_parent: bool = False) -> TrainState:
        """Return the state of `seed` before training; with `from_parent`, on the weights of `start_from`."""
        if from_parent:
            recipe = self.load_parent_parameters()
        elif seed == self.config.training.seed:
            recipe = self.recipe
        else:
            recipe = self._build_recipe(dataclasses.replace(self.config.training, seed=seed))
        return self.trainer.init(recipe, seed)

    def load_parent_parameters(self) -> Recipe:
        """Return the recipe with the networks and the cost objective of the run that `start_from` names."""
        path = RunDirectory(Path(self.config.training.start_from)).checkpoint
        return dataclasses.replace(
            self.recipe,
            networks=load_checkpoint(path, self.recipe.networks, "networks."),
            rule=load_checkpoint(path, self.recipe.rule, "rule."),
        )

    def build_shared_policy(self) -> Policy:
        """Return an untrained policy with shared parameters. It shows which weights have an agent axis."""
        training = dataclasses.replace(self.config.training, parameters="shared")
        return self._build_recipe(training).networks.policy

    def with_config(self, config: RunConfig) -> "Experiment":
        """Return an experiment with the task settings and channel of `config`: this one, if they match."""
        if config.task_settings != self.config.task_settings:
            if config.task_settings not in self._task_variants:
                self._task_variants[config.task_settings] = Experiment(config)
            return self._task_variants[config.task_settings].with_config(config)
        if config.channel == self.config.channel:
            return self
        env = self.env
        if bool(config.channel.radio_range) != env.measures_distances and env.max_hops:
            env = copy.copy(env)
            env.measures_distances = not env.measures_distances
        return Experiment(config, env)

    def _list_preparations(self) -> list[Callable[[], object]]:
        """Return the parts of a run's final evaluation that need no trained policy. All are cached."""
        config = self.config

        def compile_evaluator(episode_count: int) -> None:
            Evaluator(self.env, episode_count).lower(self.recipe.networks.policy).compile()

        steps: list[Callable[[], object]] = [
            functools.partial(importlib.import_module, module) for module in FINALIZATION_MODULES
        ]
        if config.method_spec.trains_all_budgets:
            steps.append(lambda: compile_evaluator(self.default_episode_count))
        if config.for_final_evaluation({}).task_settings == config.task_settings:
            steps.append(lambda: compile_evaluator(config.evaluation.episodes))
        if self.env.horizon <= LONG_EPISODE_STEPS:  # Longer ones can delay the first update by a minute.
            steps.append(lambda: self.scripted_baselines)
        return steps

    def _build_recipe(self, training: TrainingSettings) -> Recipe:
        kit = Kit(self.env, training, self.config.channel)
        return build_recipe(self.config.method, kit, self.config.method_settings)


def make_vector_env(config: RunConfig) -> AbstractVectorEnv:
    """Build the vector environment of `config`'s task, with the neighbor table that its method needs."""
    configure_jax()
    settings = config.task_settings
    routing_hops = config.method_settings.max_hops
    if config.task in TASKS:
        task = config.task_spec.import_builder()(settings)
        env_class = pkgutil.resolve_name(settings.get_vector_env_reference())
        env = env_class(task, routing_hops)
    else:
        assert isinstance(settings, CustomTaskSettings)
        worker_count = jax.local_device_count() if jax.default_backend() == "cpu" else loky.cpu_count()
        env = make_custom_env(config.task, settings, routing_hops, worker_count)
    env.measures_distances = bool(config.channel.radio_range)
    if config.training.learner_version == 1:
        # A stored run keeps the denominator of the usage that its metrics and summary already hold.
        env.reference_graph = env.graph
    return env


def describe_task(config: RunConfig) -> dict[str, object]:
    """Validate `config`'s task and return its sizes. A built-in task gets the same checks as a user's."""
    env = make_vector_env(config)
    if config.task in TASKS and isinstance(env, JaxVectorEnv):
        env = CheckedVectorEnv(config.task, env.task, None, CustomTaskSettings().timeout)
    with contextlib.closing(env):
        env.check()
    description: dict[str, object] = {"task": config.task, "ok": True, "agents": env.graph.agent_count}
    if env.agent_specs is not None:
        description["names"] = list(env.agent_specs.names)
    return description | {
        "observations": env.get_observation_spec().observation.shape[-1],
        "actions": int(env.action_space.size),
        "continuous": isinstance(env.action_space, Continuous),
        "horizon": int(env.horizon),
        "links": int((env.graph.hops > 0).sum()),
    }


def evaluate_scripted_baselines(
    config: RunConfig, env: AbstractVectorEnv, episode_count: int, seed: int
) -> ScriptedResults:
    """Evaluate the scripted policies of a task. The result is empty if it has none.

    Args:
        config: Names the task.
        env: The task's environment.
        episode_count: Number of episodes per policy.
        seed: The seed of the episodes.
    """
    if config.task_spec.scripts is None:
        return {}
    make_policies = pkgutil.resolve_name(config.task_spec.scripts)
    return evaluate_scripted_policies(env, make_policies(env.task), episode_count, seed)
