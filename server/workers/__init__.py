"""Remote workers: the front end's port for them, the ways to be one, and how the two meet."""
