"""A model on the ranks of a ``torchrun`` job. The public names are in ``fxsplit.distributed``."""
