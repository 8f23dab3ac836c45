"""The parts of a training run: its input, its measurements and the caller's hooks."""
