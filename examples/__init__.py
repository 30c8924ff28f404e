"""Programs that show moe-jax in use. They are not part of the wheel."""
