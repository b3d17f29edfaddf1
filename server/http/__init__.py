"""KServe v2 over HTTP/1.1: a Quart-Trio app on Hypercorn, with a fast path in front."""
