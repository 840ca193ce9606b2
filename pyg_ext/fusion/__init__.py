"""The core: a formula over edges is an expression, from which its kernels and its derivatives follow."""
