"""Triton's gRPC protocol, on Trio.

A `Session` is one HTTP/2 connection. Each of its `Stream`s has a task, which runs one of the
`methods` on an `Rpc`: the stream seen as messages and a status.
"""
