"""What drives each kind of device: this machine's, cards from the catalogue, and those of other machines."""
