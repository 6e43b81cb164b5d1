"""Runs a model whose streamed weights stay on the host, and are loaded to a device for each op that reads them.

A call gets an ``Unloaded`` tensor in place of each such weight: one on the device that has no memory. Autograd saves
that, so backward and checkpoints load the weight again, with no code of their own. ``LoadWindow`` loads ahead of need.
"""
