"""The base class of the stages that add state, inputs or noise to one exchange."""

from jaxtyping import Array, PRNGKeyArray, PyTree

from reticent.agents.exchange import Exchange
from reticent.agents.stage import AbstractStage
from reticent.channel.noise import NoiseDistribution


class AbstractExchangeStage(AbstractStage):
    """A stage that runs `exchange` once in each step. By default, it has the exchange's state and noise."""

    exchange: Exchange

    def init_state(self, env_count: int, agent_count: int) -> PyTree[Array]:
        return self.exchange.init_state(env_count, agent_count)

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> PyTree[Array]:
        return self.exchange.sample_noise(key, step_count)

    def get_noise_distributions(self) -> PyTree[NoiseDistribution]:
        return self.exchange.get_noise_distributions()
