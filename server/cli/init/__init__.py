"""`tercet init`: a model to start from."""
