"""Records a decoding step as CUDA graphs, and replays it. The host then issues a few launches instead of each op.

    Program ─padding─▶ the same step with fixed shapes ─decoding_step─▶ runs of ops on one device ─recording─▶ graphs

``frontend/replayer.py`` decides when.
"""
