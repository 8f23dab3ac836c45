"""Dealing labelled images into splits and folds."""
