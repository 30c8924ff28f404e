"""What every other folder builds on. It knows nothing of experts."""
