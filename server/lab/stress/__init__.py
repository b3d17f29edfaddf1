"""`tercet stress`: generated requests and awkward callers, against any KServe v2 server."""
