"""Triton's protocol extensions, once for both HTTP and gRPC."""
