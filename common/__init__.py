"""Training machinery that knows nothing of ResNets."""
