"""What GPU kernels are written in: tiles, pieces of rows, and launches."""
