"""`install`: what `accelerate` does for one model, for a whole process and its children.

Importing this room imports neither torch nor PyG. A script may set `OMP_NUM_THREADS` before it imports them, and many
child processes never do.
"""
