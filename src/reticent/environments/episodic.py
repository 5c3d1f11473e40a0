"""The vector environment of a built-in task that is evaluated as a custom task is."""

from reticent.environments.base import JaxVectorEnv


class EpisodicVectorEnv(JaxVectorEnv):
    """A task written in JAX whose episodes may differ in length."""

    episodic = True
