"""Data set tools."""
