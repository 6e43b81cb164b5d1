"""What users touch: patching a model, one call, ``generate``, ``train_step`` and saving."""
