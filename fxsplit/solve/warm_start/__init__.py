"""The quick searches that give the integer programme a plan to beat."""
