"""`install` puts this folder on the `PYTHONPATH` of child processes, so nothing else belongs in it."""
