"""A compiled model's life: when it is planned, where its weights go, and whether a call runs as a graph."""
