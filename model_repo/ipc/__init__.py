"""The messages between the server and a host process, and their framing."""
