"""The back ends: `reference` (plain torch, any device), `cpu` (Numba) and `cuda` (Triton).

`interface` says what the last two provide. They are imported on first use.
"""
