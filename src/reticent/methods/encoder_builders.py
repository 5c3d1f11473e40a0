"""Builds the observation encoder that the setting `encoder` names."""

from reticent.agents.encoders import StructuredEncoder
from reticent.agents.layers import Initializer
from reticent.environments.base import AbstractVectorEnv
from reticent.observations import WHOLE_OBSERVATION, ObservationLayout
from reticent.user_code import import_reference, wrap_user_errors


def make_structured_encoder(
    env: AbstractVectorEnv, input_size: int, output_size: int, initializer: Initializer
) -> StructuredEncoder | None:
    """Return the CNN or the user's encoder, or None if one layer on the flat observation is the encoder.

    Args:
        env: Supplies the setting and the structure of an observation.
        input_size: The size of a flat observation.
        output_size: The number of features.
        initializer: Samples the parameters.
    """
    layout = env.observation_layout or ObservationLayout.from_shapes({WHOLE_OBSERVATION: (input_size,)})
    if env.encoder == "flat" or (env.encoder == "auto" and not layout.has_images):
        return None
    if env.encoder == "auto":
        return StructuredEncoder.create(layout, None, input_size, output_size, initializer)
    build_network = import_reference(env.encoder)
    with wrap_user_errors(f"The encoder {env.encoder}"):
        return StructuredEncoder.create(layout, build_network, input_size, output_size, initializer)
