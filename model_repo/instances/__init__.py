"""The server's side of a model instance: its process, its supervisor and its child calls."""
