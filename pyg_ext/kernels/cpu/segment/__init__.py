"""Hand-written kernels over segments."""
