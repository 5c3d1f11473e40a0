"""The audit's interventions on an exchange: packet loss, delay, shuffled payloads and random edges."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from reticent.channel.channel import Channel
from reticent.channel.link_models import AbstractLinkModel, Delay, PacketLoss


class Intervention(eqx.Module):
    """One condition of an audit. Its fields are arrays, so all conditions share one compilation.

    Attributes:
        loss: The packet loss probability per hop, which replaces the channel's.
        shuffled: Whether payloads are swapped between environments.
        rerouted: Whether the router's edges are replaced by random ones.
        delay: The latency per hop, from 1 to the channel's. None keeps the channel's.
    """

    loss: Float[ArrayLike, ""]
    shuffled: Bool[ArrayLike, ""]
    rerouted: Bool[ArrayLike, ""]
    delay: Int[ArrayLike, ""] | None = None

    def override_channel(self, channel: Channel) -> Channel:
        """Return `channel` with this intervention's packet loss probability and delay."""

        def override_model(model: AbstractLinkModel) -> AbstractLinkModel:
            if isinstance(model, PacketLoss):
                return dataclasses.replace(model, probability=self.loss)
            return dataclasses.replace(model, reduced_steps=self.delay) if isinstance(model, Delay) else model

        return dataclasses.replace(channel, link_models=tuple(map(override_model, channel.link_models)))

    def select_route[RouteTree](self, route: RouteTree, randomized_route: RouteTree) -> RouteTree:
        """Return `randomized_route` if `rerouted`, else `route`. Both are pytrees of one structure."""
        return jax.tree.map(
            lambda randomized, original: jnp.where(self.rerouted, randomized, original),
            randomized_route,
            route,
        )

    def shuffle_payloads(
        self, payload: Float[Array, "time env agent #slot width"], active_mask: Bool[Array, "time env agent"]
    ) -> Float[Array, "time env agent #slot width"]:
        """If `shuffled`, replace each agent's `payload` by its payload in another environment.

        The source is the nearest lower env index, cyclically, where the agent is in `active_mask`.
        """
        env_index = jnp.arange(active_mask.shape[1])[:, None]
        last_active_index = jax.lax.cummax(jnp.where(active_mask, env_index, -1), axis=1)
        previous_index = jnp.roll(last_active_index, 1, axis=1)
        cyclic_index = jnp.where(previous_index < 0, last_active_index[:, -1:], previous_index)
        source_index = jnp.where(self.shuffled, cyclic_index, env_index)
        return jnp.take_along_axis(payload, source_index[..., None, None], axis=1)
