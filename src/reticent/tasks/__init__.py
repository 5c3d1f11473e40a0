"""The task interface (`base.py`) and the built-in tasks. `config/tasks.py` registers them."""
