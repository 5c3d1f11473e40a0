"""Small tasks whose optimum is known, one per module. `config/diagnostics.py` registers them.

Each task's docstring derives its `Reference`. The derivations assume one sender-initiated exchange per step,
that a message arrives in the step in which it is sent, and that a receiver holds each peer's last message.
"""
