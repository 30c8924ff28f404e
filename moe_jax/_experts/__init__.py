"""What an expert is: its weights and its activation."""
