"""What is worked out from a captured graph: where it can be cut, divided into micro-batches and recomputed."""
