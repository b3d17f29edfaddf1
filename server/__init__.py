"""How the world reaches the engine: the command line, the protocols and the metrics."""
