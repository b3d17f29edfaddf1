"""Run a server: bind its ports, load its models, serve, drain and stop."""
