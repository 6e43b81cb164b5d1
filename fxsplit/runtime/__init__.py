"""Runs a split model: as a pipeline of graphs where it can, and as the user's own Python where it cannot."""
