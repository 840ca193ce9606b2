"""Kernels that are generated from a `Program`."""
