"""`tercet trace`: read an event log, check it against the specification, and measure it."""
