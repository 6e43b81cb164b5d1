"""From a model to an FX graph, with the guards that keep the graph true to the model."""
