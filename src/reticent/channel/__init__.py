"""The communication channel: the only path for data between actors, its link models and its meter."""
