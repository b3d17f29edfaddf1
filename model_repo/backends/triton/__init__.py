"""Triton's Python backend, with the `pb_utils` module that its models import."""
