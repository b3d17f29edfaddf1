"""The log that the server and its hosts share. Writing to it never blocks."""
