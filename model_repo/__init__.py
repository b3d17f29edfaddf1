"""Read model repositories, and run each instance of a model in a host process of its own."""
