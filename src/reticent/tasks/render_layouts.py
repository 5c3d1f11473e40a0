"""The layout of an episode's animation, and the generic graph and circle layouts.

Image coordinates are (x, y) from the top left corner, in units of the image's width.
"""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float

from reticent.graph import Graph

Points = Float[np.ndarray, "... 2"]
CIRCLE_RADIUS = 0.44
STRESS_ITERATIONS = 200


@dataclass(frozen=True)
class RenderLayout:
    """What to draw for one episode, in image coordinates.

    Attributes:
        positions: The center of each agent. The time axis has length 1 if agents do not move.
        agent_radius: The radius of an agent or a target.
        legend: The caption that explains the colors of `highlight_mask` and `target_positions`.
        highlight_mask: The agents to draw in red.
        roads: Polylines to draw in the background.
        road_width: The line width of `roads`.
        target_positions: The centers of targets, which are drawn in green.
        edge_curvature: The curvature of the arc that shows a message. 0 is a straight line.
        height: The image's height.
    """

    positions: Float[np.ndarray, "#time agent 2"]
    agent_radius: float
    legend: str = ""
    highlight_mask: Bool[np.ndarray, "time agent"] | None = None
    roads: list[Points] = field(default_factory=list)
    road_width: float = 0.005
    target_positions: Float[np.ndarray, "time target 2"] | None = None
    edge_curvature: float = 0.0
    height: float = 1.0


def make_graph_layout(
    graph: Graph, legend: str = "", highlight_mask: Bool[np.ndarray, "time agent"] | None = None
) -> RenderLayout:
    """Lay out `graph` on a circle if it is complete or has no edges, and by stress majorization otherwise.

    Args:
        graph: The communication graph. Its one-hop edges are drawn, unless it is complete.
        legend: The caption that explains `highlight_mask`.
        highlight_mask: The agents to draw in red.
    """
    agent_count = graph.agent_count
    agent_radius = min(0.03, 0.08 / agent_count**0.5)
    positions = compute_circle_points(np.arange(agent_count) / agent_count)
    senders, slots = np.nonzero(graph.hops == 1)
    receivers = graph.peer[senders, slots]
    if len(senders) in (0, agent_count * (agent_count - 1)):
        return RenderLayout(positions[None], agent_radius, legend, highlight_mask)

    hop_distances = _compute_hop_distances(senders, receivers, agent_count)
    positions = _fit_to_image(_minimize_stress(positions, hop_distances))
    edges = np.stack([positions[senders], positions[receivers]], axis=1)
    return RenderLayout(
        positions[None], agent_radius, legend, highlight_mask, list(edges), edge_curvature=0.15
    )


def compute_circle_points(turns: Float[np.ndarray, "..."]) -> Points:
    """Map `turns`, clockwise fractions of a revolution from the top, to a circle that fills the image."""
    angle = 2 * np.pi * turns
    return 0.5 + CIRCLE_RADIUS * np.stack([np.sin(angle), -np.cos(angle)], axis=-1)


def _compute_hop_distances(
    senders: np.ndarray, receivers: np.ndarray, agent_count: int
) -> Float[np.ndarray, "agent agent"]:
    """Compute undirected shortest path lengths. Disconnected pairs get the longest one plus 1."""
    # Every task imports this module, but only an animation needs csgraph.
    from scipy.sparse import csgraph, csr_array

    adjacency = csr_array((np.ones(len(senders)), (senders, receivers)), (agent_count, agent_count))
    distances = csgraph.shortest_path(adjacency, directed=False)
    distances[np.isinf(distances)] = distances[np.isfinite(distances)].max() + 1
    return distances


def _minimize_stress(positions: Points, target_distances: Float[np.ndarray, "agent agent"]) -> Points:
    """Move `positions` until their distances approximate `target_distances` (SMACOF's Guttman transform)."""
    for _ in range(STRESS_ITERATIONS):
        distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
        ratios = target_distances / np.maximum(distances, 1e-9)
        positions = (ratios.sum(1)[:, None] * positions - ratios @ positions) / len(positions)
    return positions


def _fit_to_image(positions: Points) -> Points:
    """Center `positions` in the image, and scale their longer side to the circle's diameter."""
    center = (positions.min(0) + positions.max(0)) / 2
    extent = np.ptp(positions, axis=0).max()
    return 0.5 + 2 * CIRCLE_RADIUS * (positions - center) / extent
