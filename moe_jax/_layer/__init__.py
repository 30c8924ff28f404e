"""The NNX and Linen modules, over one description of the settings and parameters."""
