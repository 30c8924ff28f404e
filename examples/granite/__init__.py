"""IBM's Granite 3.1 1B-A400M, running on `moe_jax.MoE`: see docs/granite.md."""
