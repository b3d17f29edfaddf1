"""Ports and connections, whatever is spoken on them."""
