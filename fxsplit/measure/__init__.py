"""What each node costs on each device, and what the links between devices cost."""
