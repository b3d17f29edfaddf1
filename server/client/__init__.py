"""The Python API: a server inside a user's own Trio program, and clients for it and for others."""
