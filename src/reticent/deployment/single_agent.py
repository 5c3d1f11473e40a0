"""One step of a multi-agent policy for a single agent, as a pure function of named arrays."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from reticent.agents.exchange import Exchange, map_exchanges
from reticent.agents.policy import Policy
from reticent.agents.stage import Cue
from reticent.channel.messages import Messages
from reticent.channel.noise import NoiseDistribution
from reticent.deployment.local_channel import ExternalChannel, LocalGraph
from reticent.environments.base import AbstractVectorEnv
from reticent.errors import UsageError
from reticent.neighbors import MovingGraph
from reticent.tasks.base import MaskedView, View, apply_masks

VIEW_INPUT_NAMES = ("observation", "arrived", "sensed", "legal", "links", "hops")
"""The fields of `View` that an actor may read. The exported inputs have the same names."""


@dataclass(frozen=True)
class CallSpec:
    """A group of outputs that the agent must produce before it can receive further inputs.

    Attributes:
        output_names: The outputs of the call.
        send_names: For a call that sends, the names of its values by role: "open" and "received", and,
            unless it is a request, "message" and "inbox". Empty for the final call.
    """

    output_names: list[str]
    send_names: dict[str, str]


class SingleAgentStep:
    """Runs the unchanged stages of a policy on a `LocalGraph` and an `ExternalChannel`.

    Args:
        policy: The policy, with only this agent's parameters.
        env: The environment that it was trained in.
        agent_index: The agent's row of the neighbor table.
        budget_adjustable: Whether the budget is an input. Otherwise the policy's own is a constant.

    Attributes:
        peers: The index of the peer in each slot, or None where the slot is unused or its peer changes.
        layout: The structure of the observation, unless it is a vector.
        noise_distributions: The distribution of each noise input.
        input_templates: Zeros with the shape and dtype of each input.
        output_specs: The shape and dtype of each output.
        calls: The calls of one step, by name and in order.
    """

    def __init__(
        self, policy: Policy, env: AbstractVectorEnv, agent_index: int, budget_adjustable: bool
    ) -> None:
        for stage in policy.stages:
            if stage.export_error:
                raise UsageError(f"This policy cannot run one agent at a time: {stage.export_error}")
        self.policy = map_exchanges(remove_network_models, policy)
        self.agent_index = agent_index
        self.agent_specs = env.agent_specs
        self.layout = env.observation_layout
        self.budget_adjustable = budget_adjustable
        self.graph = policy.exchanges[0].channel.graph if policy.exchanges else env.graph
        self.peers = self._find_peers()

        noise_spec = jax.eval_shape(lambda: self.policy.noise(jax.random.key(0), 1, self.graph.agent_count))
        noise_leaves, self.noise_structure = jax.tree.flatten(noise_spec)
        self.noise_distributions = self._get_noise_distributions()

        self.input_templates = self._make_view_templates(env.get_observation_spec())
        self.input_templates["peers_present"] = np.zeros(self.graph.slot_count, bool)
        self.input_templates["peers_arrived"] = np.zeros(self.graph.slot_count, bool)
        self.input_templates["budget"] = np.zeros((), np.float32)
        flat_state, _ = ravel_pytree(self._localize_policy({}, []).start(1, 1))
        self.input_templates["state"] = np.zeros(flat_state.shape, np.float32)
        for name, leaf in zip(self.noise_distributions, noise_leaves, strict=True):
            self.input_templates[name] = np.zeros(leaf.shape[2:], np.float32)

        self.output_specs: dict[str, jax.ShapeDtypeStruct] = jax.eval_shape(self, self.input_templates)
        self.calls: dict[str, CallSpec] = {}
        send_count = sum(name.startswith("open_") for name in self.output_specs)
        for send_index in range(send_count):
            self._add_send_call(send_index)
        self.calls["act"] = CallSpec(
            [name for name in ("action", "next_state") if name in self.output_specs], {}
        )

    def __call__(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Compute all outputs of one step from `inputs`, which has the keys of `input_templates`."""
        outboxes: list[Messages] = []
        policy = self._localize_policy(inputs, outboxes)
        budget = (
            jnp.clip(inputs["budget"] / policy.full_cost, 0, 1) if self.budget_adjustable else policy.budget
        )
        noise_leaves = [_add_batch_axes(inputs[name]) for name in self.noise_distributions]
        noise = jax.tree.unflatten(self.noise_structure, noise_leaves)
        initial_state, unravel_state = ravel_pytree(policy.start(1, 1))
        state = unravel_state(inputs["state"].astype(initial_state.dtype))

        actor_input = policy.perceive(self._make_view(inputs))
        state, policy_output = policy(state, actor_input, Cue(budget.reshape(1)), noise)

        action = policy_output.actions.sample(noise.action)[0, 0, 0]
        next_state = ravel_pytree(state)[0].astype(float)
        if self.agent_specs is not None:
            action = self.agent_specs.action_specs[self.agent_index].decode_action(action)
        outputs = {"action": action}
        if next_state.size:
            outputs["next_state"] = next_state
        for send_index, outbox in enumerate(outboxes):
            outputs[f"open_{send_index}"] = outbox.mask[0, 0, 0]
            if outbox.payload.size:
                outputs[f"message_{send_index}"] = outbox.payload[0, 0, 0]
        return outputs

    def _find_peers(self) -> list[int | None]:
        if not self.policy.exchanges or isinstance(self.graph, MovingGraph):
            return [None] * self.graph.slot_count
        has_edge = (self.graph.hops + self.graph.incoming_hops)[self.agent_index] > 0
        peers = self.graph.peer[self.agent_index]
        return [int(peer) if is_used else None for peer, is_used in zip(peers, has_edge, strict=True)]

    def _get_noise_distributions(self) -> dict[str, NoiseDistribution]:
        """Name the noise inputs in the leaf order of `PolicyNoise`, each with its distribution."""
        stage_distributions = jax.tree.leaves(
            [stage.get_noise_distributions() for stage in self.policy.stages]
        )
        distributions = {f"noise_{index}": name for index, name in enumerate(stage_distributions)}
        return distributions | {"noise_action": self.policy.head.noise_distribution}

    def _make_view_templates(self, view_spec: MaskedView) -> dict[str, np.ndarray]:
        """Return the inputs that come from the environment, without the padding of heterogeneous agents."""
        templates = {}
        for name in VIEW_INPUT_NAMES:
            spec = getattr(view_spec, name)
            if spec is not None and spec.size:
                templates[name] = np.zeros(spec.shape[2:], spec.dtype)
        if self.agent_specs is not None:
            templates["observation"] = np.zeros(
                self.agent_specs.observation_sizes[self.agent_index], np.float32
            )
            templates.pop("sensed", None)
            templates.pop("legal", None)
            action_spec = self.agent_specs.action_specs[self.agent_index]
            if action_spec.discrete:
                templates["legal"] = np.zeros(action_spec.size, bool)
        if self.layout is not None:
            templates["observation"] = np.zeros(self.layout.raw_size, np.float32)
        return templates

    def _add_send_call(self, send_index: int) -> None:
        """Add the call that produces outbox `send_index`, and the inputs that later calls get back."""
        slot_count = self.graph.slot_count
        names = {role: f"{role}_{send_index}" for role in ("open", "received")}
        message_spec = self.output_specs.get(f"message_{send_index}")
        if message_spec is None:
            self.calls[f"ask_{send_index}"] = CallSpec([names["open"]], names)
        else:
            names |= {role: f"{role}_{send_index}" for role in ("message", "inbox")}
            self.calls[f"send_{send_index}"] = CallSpec([names["open"], names["message"]], names)
            self.input_templates[names["inbox"]] = np.zeros((slot_count, message_spec.shape[-1]), np.float32)
        self.input_templates[names["open"]] = np.zeros(slot_count, np.float32)
        self.input_templates[names["received"]] = np.zeros(slot_count, np.float32)

    def _make_view(self, inputs: dict[str, Array]) -> MaskedView:
        """Build a view of one agent from `inputs`, and restore the padding of heterogeneous agents."""
        fields: dict[str, PyTree[Array]] = {name: inputs.get(name) for name in VIEW_INPUT_NAMES}
        if self.layout is not None:
            fields["observation"] = self.layout.pool_pixels(jnp.asarray(fields["observation"]))
        if self.agent_specs is not None:
            specs, index = self.agent_specs, self.agent_index
            observation_padding = specs.observation_template[index][specs.observation_sizes[index] :]
            fields["observation"] = jnp.concatenate([fields["observation"], observation_padding])
            fields["sensed"] = specs.observation_mask[index]
            padded_action_mask = specs.action_mask[index]
            action_mask = inputs.get("legal", padded_action_mask[:0])
            fields["legal"] = jnp.concatenate([action_mask, padded_action_mask[len(action_mask) :]])
        view = jax.tree.map(_add_batch_axes, View(**fields))
        return apply_masks(view, LocalGraph.from_row(self.graph, self.agent_index, inputs))

    def _localize_policy(self, inputs: dict[str, Array], outboxes: list[Messages]) -> Policy:
        """Give each exchange an `ExternalChannel` that reads `inputs` and appends to `outboxes`."""
        graph = LocalGraph.from_row(self.graph, self.agent_index, inputs)

        def replace_channel(exchange: Exchange) -> Exchange:
            channel = ExternalChannel(**vars(exchange.channel), inputs=inputs, outboxes=outboxes)
            return dataclasses.replace(exchange, channel=dataclasses.replace(channel, graph=graph))

        return map_exchanges(replace_channel, jax.tree.map(jnp.asarray, self.policy))


def remove_network_models(exchange: Exchange) -> Exchange:
    """Drop the link models that simulate a network, since a deployed agent uses a real one."""
    radio = exchange.channel.radio and dataclasses.replace(exchange.channel.radio, is_simulated=False)
    link_models = exchange.channel.get_link_models("buffer")
    channel = dataclasses.replace(exchange.channel, link_models=link_models, radio=radio)
    return dataclasses.replace(exchange, channel=channel)


def _add_batch_axes(array: Array) -> Array:
    """Add the axes (time, env, agent), each of length 1."""
    return array[None, None, None]
