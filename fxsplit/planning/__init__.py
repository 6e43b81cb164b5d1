"""The steps of ``fxsplit.compiler`` that turn a program and the user's options into problems for the solver."""
