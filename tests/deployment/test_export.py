"""Exported agents, connected only through their manifests, must act as the batched policy does."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import SMALL_SETTINGS, perturb_parameters

import reticent
from reticent.agents.stage import Cue
from reticent.config.declarations import get_setting_names
from reticent.config.run import RunConfig
from reticent.deployment.agent import ExportedAgent
from reticent.learning.rollout import collect_rollout, init_rollout_state
from reticent.runs.experiment import Experiment

STEP_COUNT = 12
MASKED_TASK = "fixtures.tasks:MaskedAgentsTask"
SPOKESMAN_METHOD = f"{Path(__file__).parents[2] / 'examples' / 'spokesman.py'}:spokesman"
CASES = {
    "silent": (MASKED_TASK, {"memory": "gru"}),
    "dial": (MASKED_TASK, {"cap": 1, "budget": 0.6, "sees_budget": True}),
    "dial-learned-bits": (MASKED_TASK, {"budget": 0.6, "bit_penalty": 0.001}),
    "lagrangian": (MASKED_TASK, {"inbox": "latest", "memory": "none", "reader": "mean"}),
    "tarmac": (MASKED_TASK, {"rounds": 2, "precision": 4, "parameters": "per-agent"}),
    "cobe": ("vote", {"agents": 3, "addressed": True}),
    "ic3net": (MASKED_TASK, {}),
    "ndq": (MASKED_TASK, {"budget": 0.5}),
    "expocomm": (MASKED_TASK, {}),
    "i2c": (MASKED_TASK, {}),
    "magic": (MASKED_TASK, {}),
    "acr": ("navigation", {"agents": 3, "budget": 0.4}),
    "dial-range": ("ring", {"agents": 4, "budget": 0.1}),
    "cppo-sampling": (MASKED_TASK, {}),
}


def make_experiment(task, method, **settings):
    """Return a small experiment, and its policy with perturbed parameters."""
    setting_names = get_setting_names(task, method)
    small_settings = {name: value for name, value in SMALL_SETTINGS.items() if name in setting_names}
    experiment = Experiment(RunConfig.resolve({"task": task, "method": method} | small_settings | settings))
    policy = perturb_parameters(experiment.recipe.networks.policy)
    if method in ("dial", "dial-range"):
        policy = policy.with_budget(settings["budget"])
    return experiment, policy


def export_agent(experiment, policy, agent_index):
    config = experiment.config
    return ExportedAgent(
        policy,
        experiment.build_shared_policy(),
        experiment.env,
        agent_index,
        task=config.task,
        method=config.method,
        budget_adjustable=config.method_spec.budget_adjustable,
    )


def make_onnx_runner(agent, output_directory):
    """Export `agent` to ONNX, and return a function with its call interface that uses onnxruntime."""
    onnxruntime = pytest.importorskip("onnxruntime")
    from reticent.deployment.onnx import write_onnx_models

    write_onnx_models(agent, output_directory)
    manifest = json.loads((output_directory / "manifest.json").read_bytes())
    calls = {call["name"]: call for call in manifest["calls"]}
    sessions = {
        name: onnxruntime.InferenceSession(output_directory / call["file"]) for name, call in calls.items()
    }

    def run_call(name, values):
        inputs = {input_name: values[input_name] for input_name in calls[name]["inputs"]}
        outputs = sessions[name].run(calls[name]["outputs"], inputs)
        return dict(zip(calls[name]["outputs"], outputs, strict=True))

    return run_call


def collect_reference_rollout(env, policy):
    """Return the views, noise, actions and sent masks of the batched policy in one environment."""
    keys = jax.random.split(jax.random.key(0), 1)

    @jax.jit
    def collect_steps():
        state = init_rollout_state(env, policy, keys)
        return collect_rollout(env, policy, state, Cue(policy.budget[None]), keys, STEP_COUNT)[1]

    rollout = collect_steps()
    fields = (rollout.view, rollout.noise, rollout.action, rollout.sent_masks)
    return jax.tree.map(lambda leaf: np.asarray(leaf[:, 0]), fields)


def get_agent_inputs(manifest, view, noise):
    """Return the inputs that one step's `view` and `noise` provide to the agent of `manifest`."""
    agent_index = manifest["agent"]
    *stage_noise, action_noise = jax.tree.leaves(noise)
    arrays = vars(view) | {f"noise_{index}": leaf for index, leaf in enumerate(stage_noise)}
    arrays["noise_action"] = action_noise
    inputs = {
        name: np.asarray(arrays[name][agent_index]) for name in arrays.keys() & manifest["values"].keys()
    }
    peers = [agent_index if peer is None else peer for peer in manifest["peers"]]
    budget = manifest["values"].get("budget", {}).get("default", 0)
    return inputs | {
        "peers_present": view.present[peers],
        "peers_arrived": view.arrived[peers],
        "budget": np.array(budget, np.float32),
    }


def deliver_messages(agent_values, manifests, active_agents, send_names):
    """Act as a perfect network: fill each agent's received mask and inbox for one send call."""
    has_payload = "message" in send_names
    for receiver in active_agents:
        for role in ("received", "inbox") if has_payload else ("received",):
            name = send_names[role]
            agent_values[receiver][name] = np.zeros_like(agent_values[receiver].get(name))
    for sender in active_agents:
        for sender_slot in np.flatnonzero(agent_values[sender][send_names["open"]]):
            receiver = manifests[sender]["peers"][sender_slot]
            receiver_slot = manifests[receiver]["peers"].index(sender)
            agent_values[receiver][send_names["received"]][receiver_slot] = 1
            if has_payload:
                rows = agent_values[sender][send_names["message"]]
                agent_values[receiver][send_names["inbox"]][receiver_slot] = rows[sender_slot % len(rows)]


def assert_agents_match_batched_policy(experiment, policy, make_runner):
    views, noises, actions, sent_masks = collect_reference_rollout(experiment.env, policy)
    agents = [export_agent(experiment, policy, index) for index in range(experiment.env.graph.agent_count)]
    runners = [make_runner(agent) for agent in agents]
    manifests = [agent.manifest for agent in agents]
    agent_values = [
        {name: np.zeros(spec["shape"], spec["dtype"]) for name, spec in manifest["values"].items()}
        for manifest in manifests
    ]
    message_count = 0
    for step in range(STEP_COUNT):
        view, noise = jax.tree.map(lambda leaf, step=step: leaf[step], (views, noises))
        active_agents = np.flatnonzero(view.present)
        for index in active_agents:
            agent_values[index] |= get_agent_inputs(manifests[index], view, noise)
        for call in manifests[0]["calls"]:
            for index in active_agents:
                agent_values[index] |= runners[index](call["name"], agent_values[index])
            if send_names := call.get("sends"):
                deliver_messages(agent_values, manifests, active_agents, send_names)
                if "message" in send_names:
                    message_count += sum(
                        agent_values[index][send_names["open"]].sum() for index in active_agents
                    )
        for index in active_agents:
            np.testing.assert_allclose(agent_values[index]["action"], actions[step, index], atol=1e-4)
            agent_values[index]["state"] = agent_values[index].get("next_state")
    assert message_count == sum(mask.sum() for mask in sent_masks)
    if policy.exchanges and policy.exchanges[0].channel.graph.max_hops:
        assert message_count > 0


@pytest.mark.parametrize("method", ["dial", "acr"])
def test_python_agents_match_the_batched_policy(method):
    task, settings = CASES[method]
    assert_agents_match_batched_policy(*make_experiment(task, method, **settings), lambda agent: agent)


@pytest.mark.parametrize("case", CASES)
def test_onnx_agents_match_the_batched_policy(case, tmp_path):
    method, (task, settings) = case.removesuffix("-learned-bits"), CASES[case]
    make_runner = functools.partial(make_onnx_runner, output_directory=tmp_path)
    assert_agents_match_batched_policy(*make_experiment(task, method, **settings), make_runner)
    # jax2onnx's replacement of `cumsum` accepts no positional axis.
    assert jnp.cumsum(jnp.arange(3), -1).tolist() == [0, 1, 3]


def test_manifest_names_noise_distributions_and_call_rejects_a_wrong_input_shape():
    agent = export_agent(*make_experiment("vote", "dial", agents=3, budget=0.3), 1)
    values = agent.manifest["values"]
    assert values["noise_0"]["distribution"] == "logistic"
    assert values["noise_action"]["distribution"] == "gumbel"
    assert values["budget"]["default"] == 0.3
    assert agent.manifest["peers"] == [0, None, 2]
    with pytest.raises(
        reticent.UsageError, match=r"needs observation of shape \(4,\), which has shape \(3,\)"
    ):
        agent("act", {"observation": np.zeros(3)})


def test_call_rejects_a_nan_observation_and_an_empty_action_mask():
    agent = export_agent(*make_experiment(MASKED_TASK, "silent"), 0)
    values = {name: np.ones(spec["shape"], spec["dtype"]) for name, spec in agent.manifest["values"].items()}
    with pytest.raises(reticent.UsageError, match="act needs a finite observation"):
        agent("act", values | {"observation": values["observation"] * np.nan})
    with pytest.raises(reticent.UsageError, match="at least one true entry in legal"):
        agent("act", values | {"legal": ~values["legal"]})
    assert "legal" in " ".join(agent.manifest["preconditions"])


def test_manifest_names_the_noise_of_a_router_that_declares_no_distribution():
    agent = export_agent(*make_experiment("vote", SPOKESMAN_METHOD, agents=3), 0)
    assert agent.manifest["values"]["noise_0"]["distribution"] == "gumbel"


def test_export_omits_the_link_models_that_simulate_the_network():
    perfect = export_agent(*make_experiment("vote", "cobe", agents=3, cap=1), 0)
    lossy = export_agent(*make_experiment("vote", "cobe", agents=3, cap=1, loss=0.2, burst=3, delay=1), 0)
    assert lossy.manifest == perfect.manifest


def test_export_rejects_sequential_policies_and_an_out_of_range_agent_index():
    with pytest.raises(reticent.UsageError, match="act in turn"):
        export_agent(*make_experiment("vote", "commformer", agents=3), 0)
    with pytest.raises(reticent.UsageError, match="from 0 to 2, not 3"):
        export_agent(*make_experiment("vote", "silent", agents=3), 3)
