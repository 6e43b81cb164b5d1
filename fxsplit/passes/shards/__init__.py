"""Finds how the devices of a group can work on one op at once, each on its share of the samples, rows or tokens."""
