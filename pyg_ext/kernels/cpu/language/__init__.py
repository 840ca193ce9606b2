"""What CPU kernels are written in: vectors, tiles, rows, threads and memory."""
