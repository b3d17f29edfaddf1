"""`tercet simulate`: the real engine under a mock clock, with simulated instances and callers."""
