"""gRPC over our own HTTP/2: connections, streams and calls, with no knowledge of Triton."""
