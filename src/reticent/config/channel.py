"""Settings of the communication channel. They apply to every method that sends messages."""

import numbers
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from reticent.config.fields import Settings, reference_field, scalar_field, toml_field
from reticent.errors import UsageError

RADIO_TOPIC = "radio"
radio_field = partial(scalar_field, topic=RADIO_TOPIC)


class RadioProfile(NamedTuple):
    """A radio's bits per second, the header bytes of its frames, and the seconds of their preamble."""

    bitrate: float
    header_bytes: int
    preamble_seconds: float


RADIO_PROFILES = {
    "its-g5": RadioProfile(6e6, 80, 40e-6),
    "wifi": RadioProfile(6e6, 64, 20e-6),
    "low-rate": RadioProfile(250e3, 11, 192e-6),
}
"""`docs/guides/radio.md` itemises the headers."""


@dataclass(frozen=True)
class ChannelSettings(Settings):
    """The medium, packet loss, latency and rate limits. The defaults are perfect links."""

    topic = "channel"

    channel: Literal["links", "radio"] = scalar_field(
        "links", "The medium: a separate link to each peer, or one shared radio that all in range hear."
    )
    inbox: Literal["fresh", "latest", "cache"] = scalar_field(
        "fresh",
        "Inbox mode: this step's messages, each peer's last message, or that message with learned aging.",
    )
    cache_version: int = scalar_field(
        1,
        "2 decodes quantised messages before it caches them. A stored run keeps its own.",
        1,
        2,
    )
    loss: float = scalar_field(0.0, "Probability that a hop drops a message.")
    burst: float = scalar_field(
        1.0, "Mean number of steps that a link keeps its loss state. 1 is independent loss.", 1, 10_000
    )
    link_loss: list = toml_field(
        list, "Further loss probabilities of single links.", "[[SENDER,RECEIVER,X],...]"
    )
    cap: int = scalar_field(0, "Maximum messages that an agent sends per step. 0 is no limit.", 0, 10_000)
    delay: int = scalar_field(0, "Latency of each hop, in steps.", 0, 100)
    jitter: int = scalar_field(0, "Maximum of a further, uniformly random latency, in steps.", 0, 100)
    link_model: str = reference_field(
        "A link model of your own, which acts after the built-in ones.", "FILE.py:CLASS"
    )
    radio_profile: Literal["its-g5", "wifi", "low-rate"] = radio_field(
        "its-g5", "Sets the preamble, and the default bitrate and header."
    )
    bitrate: float | Literal["profile"] = radio_field("profile", "Bits per second.", 1, 10**11)
    header_bytes: int | Literal["profile"] = radio_field("profile", "Bytes added to each frame.", 0, 10_000)
    step_seconds: float = radio_field(0.1, "Duration of a step of the task, in seconds.", 1e-6, 3600)
    radio_range: float = radio_field(0.0, "Distance that a frame reaches, in hops. 0 is no limit.", 0, 10**6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_radio and self.cap:
            raise UsageError(f"cap must be 0 on a radio, not {self.cap}: one frame reaches every peer.")
        for name in self.get_radio_names():
            if not self.is_radio and getattr(self, name) != self.get_fields()[name].default:
                raise UsageError(f"{name}={getattr(self, name)} has no effect without --channel radio.")
        if not (isinstance(self.link_loss, list) and all(map(_is_link_loss_entry, self.link_loss))):
            raise UsageError(
                "link_loss must list [sender, receiver, probability], with agent indices and a probability "
                f"from 0 to 1, as in [[0, 1, 0.5]], not {self.link_loss!r}."
            )

    def __hash__(self) -> int:
        return hash((self.channel, self.loss, self.delay))

    @classmethod
    def get_radio_names(cls) -> list[str]:
        """Return the names of the settings that only a radio has."""
        return [
            name for name, field in cls.get_fields().items() if field.metadata.get("topic") == RADIO_TOPIC
        ]

    @property
    def is_radio(self) -> bool:
        return self.channel == "radio"

    def resolve_radio_profile(self) -> RadioProfile:
        """Return the profile `radio_profile`, with `bitrate` and `header_bytes` where they are numbers."""
        profile = RADIO_PROFILES[self.radio_profile]
        return RadioProfile(
            profile.bitrate if self.bitrate == "profile" else self.bitrate,
            profile.header_bytes if self.header_bytes == "profile" else self.header_bytes,
            profile.preamble_seconds,
        )


def _is_link_loss_entry(entry: object) -> bool:
    match entry:
        case [int(sender), int(receiver), numbers.Real() as probability]:
            return min(sender, receiver) >= 0 and 0 <= float(probability) <= 1
    return False
