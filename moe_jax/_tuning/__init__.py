"""The tactics that a layer runs with: from a table, or from the heuristic."""
