"""Heads that are fitted to frozen features in closed form, with their out-of-fold answers. NumPy only."""
