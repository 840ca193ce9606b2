"""What a run leaves on disk: settings, checkpoints, results and figures."""
