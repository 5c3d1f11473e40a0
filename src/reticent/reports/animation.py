"""One episode as a GIF, with a line for each message."""

import io
import math
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree
from PIL import Image, ImageDraw, ImageFont, ImageOps

from reticent.agents.policy import Policy
from reticent.agents.stage import Cue
from reticent.config.run import RunConfig
from reticent.environments.base import AbstractVectorEnv
from reticent.errors import TaskError, UsageError
from reticent.files import write_atomic
from reticent.learning.episode_stats import EpisodeStats
from reticent.learning.rollout import collect_rollout, init_rollout_state
from reticent.learning.sharding import RngStream, make_env_keys
from reticent.neighbors import NeighborTable
from reticent.plots.style import ACCENT_COLOR, PRIMARY_COLOR
from reticent.runs.run import Run
from reticent.tasks.render_layouts import RenderLayout, make_graph_layout
from reticent.user_code import wrap_user_errors

MESSAGE_LEGEND = "orange: a message, dotted at its receiver"
MAX_AGENTS = 500
MAX_FRAMES = 120
ANIMATION_SECONDS = 12.0
MAX_FRAME_SECONDS = 0.6
WIDTH_PIXELS = 480
MARGIN_PIXELS = 30
"""The height of the text strips above and below the scene."""
SUPERSAMPLING = 2
"""Frames are drawn at this multiple of their size and then reduced, for antialiasing."""
PALETTE_SIZE = 48
DENSE_LINK_COUNT = 60
"""A frame with at least this many links draws them more transparently."""
ROAD_COLOR = "#e8eaed"
EDGE_COLOR = "#afb8c1"
ALERT_COLOR = "#d1242f"
TARGET_COLOR = "#57ab5a"
TEXT_COLOR = "#1c2128"

type Link = tuple[int, int]
"""A sender and a receiver."""


class Episode(NamedTuple):
    """The parts of a rollout that an animation needs, with a leading time axis.

    Attributes:
        states: What the task's `select_render_state` keeps of each state.
        active_mask: Which agents are present.
        sent_masks: For each exchange, the slots on which each agent sent a message.
        neighbors: The peer in each slot, if the table moves.
        step_stats: The reward and the message count of each step.
        done: Whether the episode ends at the step.
    """

    states: PyTree
    active_mask: Bool[Array, "time agent"]
    sent_masks: tuple[Float[Array, "time agent slot"], ...]
    neighbors: NeighborTable | None
    step_stats: EpisodeStats
    done: Bool[Array, " time"]


def write_animation(run: Run, config: RunConfig, path: Path) -> dict[str, object]:
    """Render one fresh episode, and return the result of `reticent.watch`.

    Args:
        run: The trained run.
        config: Its config with the evaluation settings applied.
        path: The GIF file to write.
    """
    snapshot = run.read_snapshot()
    experiment, policy = run.load_policy(config, snapshot)
    env = experiment.env
    if env.graph.agent_count > MAX_AGENTS:
        raise UsageError(
            f"watch draws at most {MAX_AGENTS} agents, and this task has {env.graph.agent_count:,}."
        )
    with experiment:
        episode = _collect_episode(env, policy, config.training.seed, config.evaluation.actions == "greedy")
    stats = episode.step_stats
    step_count = len(episode.done)
    layout = env.task.make_render_layout(episode.states) or make_graph_layout(env.task.graph)

    title = ", ".join(filter(None, [snapshot.status.format_caption(), config.title]))
    frames = []
    for step in range(0, step_count, math.ceil(step_count / MAX_FRAMES)):
        moving = None if episode.neighbors is None else episode.neighbors.peer[step]
        links = {
            (sender, int((exchange.channel.graph.peer if moving is None else moving)[sender, slot]))
            for exchange, sent_mask in zip(policy.exchanges, episode.sent_masks, strict=True)
            for sender, slot in np.argwhere(sent_mask[step] > 0.5).tolist()
        }
        with wrap_user_errors("render"):
            pixels = env.task.render(jax.tree.map(itemgetter(step), episode.states))
        if pixels is None:
            image = _draw_scene(layout, step, np.flatnonzero(episode.active_mask[step]), sorted(links))
            legend = "; ".join(filter(None, [MESSAGE_LEGEND, layout.legend]))
        else:
            image, legend = _frame_pixels(np.asarray(pixels)), ""
        status = f"step {step + 1}: {stats.transmission_count[step]:.0f} sent"
        _draw_labels(image, title, status, legend)
        frames.append(image.reduce(SUPERSAMPLING))
    write_atomic(path, _encode_gif(frames))
    return {
        "gif": str(path),
        "path": str(run.path),
        **snapshot.status.to_dict(),
        "steps": step_count,
        "frames": len(frames),
        "reward": float(stats.reward.mean()),
        "usage": float(stats.comm_cost.messages.sum() / stats.active_edge_count.sum().clip(1)),
    }


def _collect_episode(env: AbstractVectorEnv, policy: Policy, seed: int, greedy: bool) -> Episode:
    """Roll out `policy` in one environment, and return its first episode as NumPy arrays."""

    @jax.jit
    def roll_out(policy: Policy, seed: int) -> Episode:
        reset_keys = make_env_keys(seed, RngStream.RENDER, 0, 1)
        step_keys = make_env_keys(seed, RngStream.RENDER, 1, 1)
        state = init_rollout_state(env, policy, reset_keys)
        _, rollout = collect_rollout(
            env, policy, state, Cue(policy.budget[None]), step_keys, env.horizon, greedy=greedy
        )
        states = env.task.select_render_state(rollout.env_state)
        view = rollout.view
        return Episode(
            states, view.present, rollout.sent_masks, view.neighbors, rollout.step_stats, rollout.done
        )

    batched_episode = jax.device_get(env.block_until_ready(roll_out(policy, seed), env.horizon))
    step_count = int(batched_episode.done.argmax()) + 1
    return jax.tree.map(lambda leaf: leaf[:step_count, 0], batched_episode)


def _draw_scene(
    layout: RenderLayout, step: int, active_agents: np.ndarray, links: Sequence[Link]
) -> Image.Image:
    """Draw the roads, targets, `links` and `active_agents` of one step, at the supersampled size."""
    width = SUPERSAMPLING * WIDTH_PIXELS
    margin = SUPERSAMPLING * MARGIN_PIXELS
    image = Image.new("RGB", (width, int(width * layout.height) + 2 * margin), "white")
    draw = ImageDraw.Draw(image, "RGBA")
    # The time axis has length 1 if the agents do not move.
    positions = layout.positions[step % len(layout.positions)]

    def to_pixels(points: np.ndarray) -> list[float]:
        return (points * width + [0, margin]).ravel().tolist()

    def draw_circle(center: np.ndarray, radius: float, color: str) -> None:
        draw.ellipse(to_pixels(center + np.array([[-radius], [radius]])), color)

    road_color = ROAD_COLOR if layout.road_width > 0.01 else EDGE_COLOR
    for road in layout.roads:
        draw.line(to_pixels(road), road_color, round(layout.road_width * width))
        for joint in road[1:-1]:
            draw_circle(joint, layout.road_width / 2, ROAD_COLOR)
    if layout.target_positions is not None:
        for target_position in layout.target_positions[step]:
            draw_circle(target_position, layout.agent_radius, TARGET_COLOR)
    link_alpha = "b0" if len(links) < DENSE_LINK_COUNT else "50"
    for sender, receiver in links:
        arc = _compute_arc(positions[sender], positions[receiver], layout.edge_curvature)
        draw.line(to_pixels(arc), ACCENT_COLOR + link_alpha, SUPERSAMPLING + 1)
        # A dot on the receiver's boundary shows the direction.
        last_segment = arc[-2] - arc[-1]
        direction = last_segment / (np.linalg.norm(last_segment) + 1e-9)
        draw_circle(arc[-1] + direction * (layout.agent_radius + 0.007), 0.006, ACCENT_COLOR)
    for agent in active_agents:
        is_highlighted = layout.highlight_mask is not None and layout.highlight_mask[step, agent]
        draw_circle(positions[agent], layout.agent_radius, ALERT_COLOR if is_highlighted else PRIMARY_COLOR)
    return image


def _frame_pixels(pixels: np.ndarray) -> Image.Image:
    """Scale the result of a task's `render` to the supersampled width, between the two margins."""
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3 or not pixels.size:
        raise TaskError(
            f"render must return uint8[height, width, 3], not {pixels.dtype}{list(pixels.shape)}."
        )
    width, margin = SUPERSAMPLING * WIDTH_PIXELS, SUPERSAMPLING * MARGIN_PIXELS
    scene = ImageOps.contain(Image.fromarray(pixels), (width, width), Image.Resampling.NEAREST)
    return ImageOps.pad(scene, (width, scene.height + 2 * margin), Image.Resampling.NEAREST, "white")


def _draw_labels(image: Image.Image, title: str, status: str, legend: str) -> None:
    """Write `title` and `status` in the top margin of `image`, and the legend in the bottom margin."""
    draw = ImageDraw.Draw(image, "RGBA")
    margin = SUPERSAMPLING * MARGIN_PIXELS
    header_font = ImageFont.load_default(14 * SUPERSAMPLING)
    legend_font = ImageFont.load_default(11 * SUPERSAMPLING)
    draw.text((margin // 4, margin // 2), title[:40], TEXT_COLOR, header_font, "lm")
    draw.text((image.width - margin // 4, margin // 2), status, TEXT_COLOR, header_font, "rm")
    draw.text((image.width // 2, image.height - margin // 2), legend, TEXT_COLOR, legend_font, "mm")


def _compute_arc(start: np.ndarray, end: np.ndarray, curvature: float) -> np.ndarray:
    """Sample a parabola from `start` to `end`. It curves left, so a link's two directions do not overlap."""
    fractions = np.linspace(0, 1, 12 if curvature else 2)[:, None]
    chord = end - start
    left_normal = np.array([chord[1], -chord[0]])
    return start + fractions * chord + 2 * curvature * fractions * (1 - fractions) * left_normal


def _encode_gif(frames: Sequence[Image.Image]) -> bytes:
    frame_milliseconds = round(1000 * min(ANIMATION_SECONDS / len(frames), MAX_FRAME_SECONDS))
    first_frame, *other_frames = [frame.quantize(PALETTE_SIZE, Image.Quantize.FASTOCTREE) for frame in frames]
    buffer = io.BytesIO()
    first_frame.save(
        buffer, "GIF", save_all=True, append_images=other_frames, duration=frame_milliseconds, loop=0
    )
    return buffer.getvalue()
