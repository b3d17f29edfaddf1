"""The proxy that sends a completion to a context server and then to a generation server."""
