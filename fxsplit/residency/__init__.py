"""What is on the devices: the ledger of their memory, when to plan again, and moving weights."""
