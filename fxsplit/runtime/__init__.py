"""Runs the graphs that codegen emits: pipelines, transfers and workers."""
