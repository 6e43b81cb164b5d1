"""Works out what sites cost on a group of devices, from each device's times for the whole ops."""
