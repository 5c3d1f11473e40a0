"""A run: its directory and checkpoint, the loop that trains it, and the handle that opens it."""
