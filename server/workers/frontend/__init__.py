"""A front end's side of remote workers: the listener, the registry and remote instances."""
