"""Conversion of a user's graph to built-in types. Settings use it, so it imports no array library."""

from typing import Any


def graph_to_builtins(graph: Any) -> object:
    """Convert a user's `graph`: arrays and tuples to lists, a networkx graph to a dict of neighbor lists."""
    if hasattr(graph, "adjacency") or isinstance(graph, dict):
        return {str(node): [str(peer) for peer in graph[node]] for node in graph}
    if hasattr(graph, "toarray"):
        return graph.toarray().tolist()
    if hasattr(graph, "tolist"):
        return graph.tolist()
    return [graph_to_builtins(item) for item in graph] if isinstance(graph, list | tuple) else graph
