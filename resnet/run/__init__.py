"""From settings, data and a machine to a run."""
