"""Candidates whose backbone is fine-tuned, and taught by a better model."""
