"""From tokens to logits, scores and a choice of experts, and how even that choice is."""
