"""The link between a front end and a worker: discovery, handshake, framing and messages."""
