"""The integer programme: its variables, its constraints, its objectives and their lower bounds."""
