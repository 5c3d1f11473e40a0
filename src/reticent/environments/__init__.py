"""Vector environments, task validation, and adapters for PettingZoo and JaxMARL."""
