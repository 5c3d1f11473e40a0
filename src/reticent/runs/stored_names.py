"""The spelling of checkpoint keys in format 1, where it differs from the field names in code."""

import jax
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey
from jaxtyping import PyTree

STORED_FIELD_NAMES = {
    "JaxMarlState": {"env_state": "inner", "active_mask": "present", "step_count": "clock"},
    "PlatoonState": {"step_count": "clock", "initial_speed": "first_speed"},
    "PowerGridState": {"step_count": "clock", "circuit_state": "flows", "load_scales": "scales"},
    "RelayState": {"offset_index": "choice"},
    "SensorData": {
        "detected_count": "seen",
        "halted_count": "halted",
        "assigned_count": "held",
        "vehicle_count": "vehicles",
        "arrived_count": "trips",
        "loaded_count": "loaded",
        "step_count": "clock",
    },
    "SignalState": {"sensor_data": "readings"},
    "Messages": {"mask": "open"},
    "Policy": {"budget_logit": "level", "observation_stats": "moments", "budget_embedding": "budget_weight"},
    "ResidualGRU": {"input_layers": "inputs", "recurrent_weights": "recurrent"},
    "RunningMeanStd": {"count": "weight"},
    "ActionHead": {"log_std": "log_spread"},
    "GumbelSigmoidGate": {"score_layer": "scores"},
    "BroadcastGate": {"score_layer": "scores"},
    "PriorGate": {"score_layer": "scores"},
    "StraightThroughBudgetGate": {"score_layer": "scores"},
    "RankingGate": {"score_layer": "scores"},
    "AbstractBudgetConditioned": {"logit_offsets": "corrections"},
    "Exchange": {
        "self_layer": "own",
        "message_weight": "others",
        "message_encoder": "writer",
        "aggregator": "reader",
    },
    "LinearEncoder": {"layers": "codes"},
    "PerSlotAggregator": {"payload_weight": "contents", "mask_weight": "marks"},
    "DecodingAggregator": {"hidden_layer": "expansion", "aggregator": "reader"},
    "AttentionAggregator": {"query_layer": "query"},
    "GraphAttentionAggregator": {"receiver_layer": "receiver", "sender_weight": "sender"},
    "CausalInfluenceLoss": {"factor_layer": "factors"},
    "PeerHistory": {"peer_age": "tenure", "message_features": "impressions"},
    "RangePolicy": {"self_layer": "own", "message_weight": "others", "output_layer": "logits"},
    "MagicScheduler": {"scheduling_exchange": "survey", "peer_weight": "peer", "score_layer": "scores"},
    "CommFormerStage": {"edge_logits": "edges", "action_exchange": "relay", "gru": "memory"},
    "TrainState": {
        "opt_state": "optimiser",
        "cost_objective": "rule",
        "rollout_state": "carry",
        "update_count": "update",
    },
    "RolloutState": {
        "env_state": "states",
        "policy_state": "memory",
        "episode_stats": "episode",
        "truncation_step": "cut_at",
    },
    "EpisodeStats": {
        "active_edge_count": "pairs",
        "comm_cost": "charge",
        "metrics": "measures",
        "range_stats": "listening",
        "paper_message_count": "declared",
    },
    "Critic": {"extra_input_weight": "extras", "pooling_layer": "pooled"},
    "PopArt": {"target_stats": "moments"},
    "LagrangeMultiplier": {"value": "price"},
    "MultiBudgetObjective": {"anneal_factor": "exploration", "squared_advantage_stats": "squared_advantage"},
    "ActionPredictionLoss": {"action_head": "read_out"},
    "VehicleState": {
        "route_node": "leg",
        "wait_seconds": "waited",
        "last_connection": "came_by",
        "vehicle_count": "count",
        "departed_count": "entered",
        "edge_mean_speed": "flow_speed",
    },
}
"""Class name -> field name -> stored name. A subclass inherits the entry of its base class.

To rename a field, add it here. Never reorder fields: Adam's moments are one vector, in leaf order.
"""


def get_stored_key(tree: PyTree, path: KeyPath) -> str:
    """Return the checkpoint key of the leaf of `tree` at `path`.

    Args:
        tree: The training state, or a part of it.
        path: The leaf's path, from `jax.tree.leaves_with_path`.
    """
    segments, node = [], tree
    for entry in path:
        segments.append(_get_stored_name(type(node), jax.tree_util.keystr((entry,), simple=True)))
        match entry, node:
            case GetAttrKey(), _:
                node = getattr(node, entry.name, None)
            case DictKey(), dict():
                node = node[entry.key]
            case SequenceKey(), list() | tuple():
                node = node[entry.idx]
            case _:
                node = None  # A pytree with its own flattening: nothing below it is translated.
    return ".".join(segments)


def _get_stored_name(node_class: type, field_name: str) -> str:
    """Translate one field name. A user's class never matches, even if it has a built-in class's name."""
    for base in node_class.__mro__:
        stored_names = STORED_FIELD_NAMES.get(base.__name__, {})
        if base.__module__.startswith("reticent.") and field_name in stored_names:
            return stored_names[field_name]
    return field_name
