"""The command-line interface: parses flags, calls the API and prints its results."""
