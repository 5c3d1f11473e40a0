"""Multi-agent PPO (MAPPO or IPPO), compiled end to end, for any method on any task.

Training is centralised and execution is decentralised: only critics see privileged information. Start at
`trainer.Trainer.update_step`. It collects a rollout (`rollout`), computes GAE (`advantages`, `batch`) from
the value functions (`critics`), and minimises the PPO loss (`ppo`). A method supplies a `recipe.Recipe`.
"""
