"""Studies: products of tasks, methods, settings and seeds, run locally or on Ray."""
