"""Formulas for compute, links, memory and schedules. Nothing here imports torch."""
