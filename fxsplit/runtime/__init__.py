"""Runs the graphs that lowering emits: pipelines, transfers and workers."""
