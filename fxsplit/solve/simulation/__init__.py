"""Predicts the time and the memory of given stages. It shares no formula with the search, and so can judge it."""
