"""The check, during a trace, that the graph does all that the model's Python did."""
