"""From a command's settings, its data and the machine to a run that is ready to start."""
