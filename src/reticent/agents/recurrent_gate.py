"""An exchange and a GRU, in which the gates read the GRU's state (COBE, section 3.2)."""

from reticent.agents.exchange import ExchangeNoise, ExchangeOutput, ExchangeState, scan_stage
from reticent.agents.exchange_stage import AbstractExchangeStage
from reticent.agents.gru import HiddenState, ResidualGRU
from reticent.agents.stage import ActorInput, Cue, Features

type RecurrentGateState = tuple[ExchangeState, HiddenState]


class RecurrentGateExchange(AbstractExchangeStage):
    """Runs `exchange` and then `gru`. The router reads the features plus the previous step's hidden state.

    That state is stored in the draw, so a replay needs no scan over the exchange, and no gate trains the GRU.
    """

    gru: ResidualGRU

    def init_state(self, env_count: int, agent_count: int) -> RecurrentGateState:
        return self.exchange.init_state(env_count, agent_count), self.gru.init_state(env_count, agent_count)

    def __call__(
        self,
        carry: RecurrentGateState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: ExchangeNoise,
        draw: Features | None,
    ) -> tuple[RecurrentGateState, Features, ExchangeOutput]:
        if draw is None and len(features) > 1:
            return scan_stage(self, carry, features, actor_input, cue, noise)
        exchange_state, hidden_state = carry
        memory = hidden_state * actor_input.continuing_mask if draw is None else draw
        exchange_state, features, output = self.exchange(
            exchange_state, features, actor_input, cue, noise, None, router_features=features + memory
        )
        hidden_state, features, _ = self.gru(hidden_state, features, actor_input, cue, None, None)
        return (exchange_state, hidden_state), features, output.with_sample(memory)
