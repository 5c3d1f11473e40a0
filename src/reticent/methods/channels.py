"""Builds the channel of an exchange, and divides a step's capacity among a policy's exchanges."""

import dataclasses

from reticent.agents.exchange import Exchange, map_exchanges
from reticent.agents.policy import Policy
from reticent.channel.radio import Radio
from reticent.config.channel import ChannelSettings
from reticent.errors import UsageError


def make_radio(settings: ChannelSettings, is_addressed: bool) -> Radio | None:
    """Return the radio of `settings`, or None on links. `is_addressed` is its attribute."""
    if not settings.is_radio:
        return None
    profile = settings.resolve_radio_profile()
    return Radio(profile, settings.step_seconds, settings.radio_range, is_addressed=is_addressed)


def share_capacity(policy: Policy) -> Policy:
    """Divide the cap, or the radio's time, evenly among the copies and requests in a step of `policy`."""
    send_count = sum(exchange.channel.copies + int(exchange.counts_requests) for exchange in policy.exchanges)

    def assign_share(exchange: Exchange) -> Exchange:
        channel = exchange.channel
        if 0 < channel.cap < send_count:
            raise UsageError(
                f"cap must be at least {send_count}, not {channel.cap}: "
                f"the method sends {send_count} times a step."
            )
        radio = channel.radio and dataclasses.replace(channel.radio, round_count=send_count)
        if radio is not None:
            payload_bits = channel.count_fixed_bits(exchange.message_encoder.payload_size)
            radio.count_time_slots(radio.count_frame_bytes(payload_bits, channel.graph.slot_count))
        channel = dataclasses.replace(channel, cap=channel.cap // send_count, radio=radio)
        return dataclasses.replace(exchange, channel=channel)

    return map_exchanges(assign_share, policy)
