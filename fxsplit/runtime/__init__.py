"""Runs lowered programs: pipelines and their interpreter, copies between devices, and what graphs call."""
