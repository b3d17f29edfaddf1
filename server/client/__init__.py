"""Clients for an engine in the same program, and for a KServe v2 server at a URL."""
