"""From a program and a plan to GraphModules with transfer nodes."""
