"""Runs a model's own Python across devices, for calls that have no graph."""
