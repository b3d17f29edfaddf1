"""The server's settings, and the command line that is derived from them."""
