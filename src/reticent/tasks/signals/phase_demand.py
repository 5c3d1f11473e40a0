"""The traffic that each phase of a signal would serve, as features of the signal's observation."""

import numpy as np
from jaxtyping import Float, Shaped

from reticent.tasks.signals.lights import GREEN_LETTERS
from reticent.tasks.signals.network import SignalNetwork

ZONE_METERS = 40.0, 110.0
"""The lengths of the zones before a lane's end in which vehicles are counted."""


def tabulate_phase_letters(network: SignalNetwork) -> Shaped[np.ndarray, "agent phase link"]:
    """Return the letter of each link in each phase of `network`, padded with spaces."""
    phase_count = max(len(signal.phases) for signal in network.signals)
    letters = np.full((len(network.signals), phase_count, network.link_count), " ")
    for agent, signal in enumerate(network.signals):
        for phase_index, phase in enumerate(signal.phases):
            letters[agent, phase_index, : len(phase)] = list(phase)
    return letters


def compute_service_weights(network: SignalNetwork) -> Float[np.ndarray, "agent phase link"]:
    """Weight each phase's green links, so that a lane counts by the fraction of its links that are green."""
    lanes = network.incoming_lanes
    links_on_lane = (lanes[:, :, None] == lanes[:, None, :]).sum(-1)
    is_green = np.isin(tabulate_phase_letters(network), list(GREEN_LETTERS))
    return (is_green / links_on_lane[:, None]).astype(np.float32)
