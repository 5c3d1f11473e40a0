"""Settings, presets and the task and method registries. Nothing here imports JAX."""
