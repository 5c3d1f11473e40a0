"""Traffic Junction (Sukhbaatar et al. 2016), with the dynamics of IC3Net's simulator (Singh et al. 2019)."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reticent.config.task_settings import JunctionSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.junction_layout import HARD_LAYOUT, MEDIUM_LAYOUT
from reticent.tasks.render_layouts import RenderLayout

GAS_ACTION, BRAKE_ACTION = 0, 1
CRASH_PENALTY = 10.0
AGE_PENALTIES = {"original": 0.01, "cobe": 0.5}
"""The penalty per step of a car's age, for each value of the setting `reward`."""
CELLS_PER_HOP = 2


class JunctionState(eqx.Module):
    """The cars, in a fixed number of slots. A new car reuses the slot of one that has left.

    Attributes:
        alive: Whether the slot holds a car.
        route: The index of the car's route in `JunctionLayout.routes`.
        progress: The index of the car's cell along its route.
        age: The number of steps since the car was spawned.
        last_action: The most recent action in the slot.
        failed: Whether any crash has occurred in the episode.
    """

    alive: Bool[Array, " car"]
    route: Int[Array, " car"]
    progress: Int[Array, " car"]
    age: Int[Array, " car"]
    last_action: Int[Array, " car"]
    failed: Bool[Array, ""]


class SpawnNoise(eqx.Module):
    """The uniform noise in [0, 1) that decides one step's spawns.

    Attributes:
        arrival: A car is spawned at an entry if this is at most the arrival rate.
        slot: Selects one of the empty slots.
        route: Selects one of the entry's routes.
    """

    arrival: Float[Array, " entry"]
    slot: Float[Array, " entry"]
    route: Float[Array, " entry"]


class Junction(AbstractTask):
    """Cars cross one junction on fixed routes. Each step, a car advances by one cell or brakes."""

    graph: Graph
    actions = Discrete(2)
    verdicts = ("success",)
    horizon = 40
    max_hops = 7
    layout = MEDIUM_LAYOUT
    car_count = 10
    arrival_rate = 0.2

    def __init__(self, settings: JunctionSettings) -> None:
        self.graph = Graph.complete(self.car_count)
        self.reward_variant = settings.reward
        self.defers_spawn_crashes = settings.reward == "original" and settings.reward_version > 1
        axis_offsets = np.arange(-settings.vision, settings.vision + 1)
        self.vision_offsets = (self.layout.padded_size * axis_offsets[:, None] + axis_offsets).ravel()

    def reset(self, key: PRNGKeyArray) -> JunctionState:
        zeros = jnp.zeros(self.car_count, int)
        return JunctionState(
            alive=zeros.astype(bool),
            route=zeros - 1,
            progress=zeros - 1,
            age=zeros,
            last_action=zeros,
            failed=jnp.array(False),
        )

    def observe(self, state: JunctionState) -> View:
        """Observe the last action, the route, and each visible cell's one-hot id and car count."""
        cells = self.get_cells(state)
        visible_cells = cells[:, None] + self.vision_offsets
        car_counts = ((visible_cells[..., None] == cells) & state.alive).sum(-1, keepdims=True)
        # As in the original, a cell has three more features: off-road, an unused one, and the car count.
        feature_index = jnp.arange(self.layout.road_id_count + 3)
        one_hot_ids = jnp.asarray(self.layout.cell_ids)[visible_cells][..., None] == feature_index
        cell_features = jnp.where(feature_index == feature_index[-1], car_counts, one_hot_ids)
        car_features = jnp.stack([state.last_action, state.route / (len(self.layout.routes) - 1)], axis=-1)
        observation = jnp.concatenate([car_features, cell_features.reshape(self.car_count, -1)], axis=-1)
        return View(
            observation * state.alive[:, None],
            present=state.alive,
            arrived=state.age == 0,
            hints=state.age[:, None] / 10,
        )

    def step(
        self, state: JunctionState, action: Int[Array, " car"], key: PRNGKeyArray
    ) -> tuple[JunctionState, Outcome]:
        noise = SpawnNoise(*jax.random.uniform(key, (3, self.layout.entry_count)))
        return self.step_with_noise(state, action, noise, self.arrival_rate)

    def step_with_noise(
        self, state: JunctionState, action: Int[Array, " car"], noise: SpawnNoise, arrival_rate: float | Array
    ) -> tuple[JunctionState, Outcome]:
        """Step deterministically: move the cars, spawn new ones, then count crashes.

        Args:
            state: The state before the step.
            action: `GAS_ACTION` or `BRAKE_ACTION`, for each slot.
            noise: The noise that decides the spawns.
            arrival_rate: The probability of a spawn at each entry.
        """
        previous_state = state
        state = self._spawn_cars(self._move_cars(state, action), noise, arrival_rate)
        cells = self.get_cells(state)
        crashed = state.alive & _is_cell_shared(cells, state.alive)
        state = dataclasses.replace(state, failed=state.failed | crashed.any())

        reward = -AGE_PENALTIES[self.reward_variant] * state.age - CRASH_PENALTY * crashed
        if self.reward_variant == "cobe":
            reward = state.alive * reward.sum() / jnp.maximum(state.alive.sum(), 1)
        shaped_reward = None
        if self.defers_spawn_crashes:
            # A slot's reward belongs to the car that acted in it, so a new car pays at its own first step.
            shaped_reward = jnp.where(state.age == 0, 0.0, reward)
            shaped_reward -= CRASH_PENALTY * self._find_spawn_crashes(previous_state)
        metrics = {
            "success": ~state.failed,
            "cars": state.alive.sum(),
            "crashes": crashed.sum(),
            "crashes_at_entries": (crashed & (state.progress == 0)).sum(),
            "crashes_at_crossings": (crashed & jnp.asarray(self.layout.crossing_mask)[cells]).sum(),
        }
        size = self.layout.padded_size
        crash_heatmap = jnp.zeros(size**2).at[cells].add(crashed).reshape(size, size)
        return state, Outcome(reward, measures=metrics, shaped=shaped_reward, marks=crash_heatmap[1:-1, 1:-1])

    def distances(self, state: JunctionState) -> Float[Array, "car car"]:
        """Compute the Manhattan distances between cars, in hops."""
        row, column = jnp.divmod(self.get_cells(state), self.layout.padded_size)
        return (abs(row - row[:, None]) + abs(column - column[:, None])) / CELLS_PER_HOP

    def get_cells(self, state: JunctionState) -> Int[Array, "... car"]:
        """Return the cell index of each car in `state`. An empty slot is in the off-road top left cell."""
        route_cells = jnp.asarray(self.layout.routes)[state.route, state.progress]
        return jnp.where(state.alive, route_cells, self.layout.padded_size + 1)

    def make_render_layout(self, states: JunctionState) -> RenderLayout:
        size, cells = self.layout.size, self.get_cells(states)
        row, column = np.divmod(np.asarray(cells), self.layout.padded_size)
        center_lines = [start + 1 for start in self.layout.road_starts]
        horizontal_roads = [np.array([[0, y], [size, y]]) / size for y in center_lines]
        vertical_roads = [road[:, ::-1] for road in horizontal_roads]
        return RenderLayout(
            positions=(np.stack([column, row], axis=-1) - 0.5) / size,
            agent_radius=0.36 / size,
            legend="red: a crash",
            highlight_mask=np.asarray(_is_cell_shared(cells, states.alive)),
            roads=horizontal_roads + vertical_roads,
            road_width=2 / size,
        )

    def _find_spawn_crashes(self, state: JunctionState) -> Bool[Array, " car"]:
        """Return the mask of the cars in `state` that have just been spawned into an occupied cell."""
        return state.alive & (state.age == 0) & _is_cell_shared(self.get_cells(state), state.alive)

    def _move_cars(self, state: JunctionState, action: Int[Array, " car"]) -> JunctionState:
        """Advance the cars that do not brake, and remove those that complete their route."""
        progress = state.progress + (state.alive & (action == GAS_ACTION))
        alive = state.alive & (progress < jnp.asarray(self.layout.route_lengths)[state.route])
        age = jnp.where(alive, state.age + 1, 0)
        last_action = jnp.where(alive, action, state.last_action)
        return dataclasses.replace(state, alive=alive, progress=progress, age=age, last_action=last_action)

    def _spawn_cars(
        self, state: JunctionState, noise: SpawnNoise, arrival_rate: float | Array
    ) -> JunctionState:
        """Spawn at most one car per entry, each in a uniformly chosen empty slot."""
        alive, route, progress = state.alive, state.route, state.progress
        routes_per_entry = len(self.layout.routes) // self.layout.entry_count
        for entry in range(self.layout.entry_count):
            empty_rank = jnp.cumsum(~alive) - 1
            empty_count = empty_rank[-1] + 1
            selected_rank = (noise.slot[entry] * empty_count).astype(int)
            spawn_mask = ~alive & (empty_rank == selected_rank) & (noise.arrival[entry] <= arrival_rate)
            new_route = routes_per_entry * entry + (noise.route[entry] * routes_per_entry).astype(int)
            route = jnp.where(spawn_mask, new_route, route)
            progress = jnp.where(spawn_mask, 0, progress)
            alive |= spawn_mask
        return dataclasses.replace(state, alive=alive, route=route, progress=progress)


class HardJunction(Junction):
    """The hard variant: twenty cars cross four junctions."""

    horizon = 80
    max_hops = 13
    layout = HARD_LAYOUT
    car_count = 20
    arrival_rate = 0.05


def _is_cell_shared(cells: Int[Array, "... car"], alive: Bool[Array, "... car"]) -> Bool[Array, "... car"]:
    """Return whether each car's cell holds more than one car."""
    return ((cells[..., :, None] == cells[..., None, :]) & alive[..., None, :]).sum(-1) > 1
