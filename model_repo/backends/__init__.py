"""The ways to run a model. `table` lists them for the server, and only hosts run them."""
