"""Turns a program and a plan into graphs that run.

partition   gives each op its place: a stage, a device, and perhaps a region that is recomputed
stage       copies ops of one device into a graph that takes and returns only tensors and numbers
phase       connects the stages of a pipelined phase
outer_graph makes the outermost graph: ops on the whole batch, transfer nodes, and a node for each pipeline
verify      checks each stage and each pipeline as it is made
"""
