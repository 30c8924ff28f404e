"""The tactics that a layer runs with: tables, the search that fills them, and its timing."""
