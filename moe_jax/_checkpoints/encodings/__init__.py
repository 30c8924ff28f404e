"""How quantised checkpoints encode a matrix, and which of our formats holds it unchanged."""
