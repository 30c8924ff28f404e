"""What each `model_type`'s config.json says about its MoE blocks, and what their tensors are."""
