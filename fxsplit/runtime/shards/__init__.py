"""Runs one op on all the devices of a group. One thread issues their work in turn, forward and backward."""
