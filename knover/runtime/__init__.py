"""The device, its threads and its precision."""
