"""Typed settings, read from flags, YAML and overrides."""
