"""What a client's bytes mean to our HTTP/2, and to the `h2` library's."""

from typing import NamedTuple

import h2.config
import h2.connection
import h2.events
import h2.exceptions

from tercet.server.grpc.transport.frames import FIRST_WINDOW, Http2Error
from tercet.server.grpc.transport.http2 import Http2
from tercet.server.grpc.transport.limits import CALL_WINDOW, CONNECTION_WINDOW, MAX_FRAME


class Outcome(NamedTuple):
    fault: int | None
    streams: dict  # The open ones: headers, data, whether it has ended, and its window for sending.
    window: int


class _Stream:
    receive_window = CALL_WINDOW

    def __init__(self, headers, window=0, ended=False):
        self.headers, self.data, self.ended, self.send_window = headers, b"", ended, window

    def on_data(self, data):
        self.data += data

    def on_window(self):
        pass


class _Listener:
    def __init__(self):
        self.http2 = Http2(self)

    def on_open(self, stream_id, headers, *, ended):
        self.http2.streams[stream_id] = _Stream(headers, self.http2.first_send_window, ended)

    def on_reset(self, stream_id):
        del self.http2.streams[stream_id]

    def _ignore(self, *_):
        pass

    on_settings = on_window = on_pong = _ignore


def _described(streams):
    return {n: (s.headers, s.data, s.ended, s.send_window) for n, s in streams.items()}


def ours(reads):
    http2, fault = _Listener().http2, None
    try:
        for read in reads:
            list(http2.receive(read))
    except Http2Error as error:
        fault = error.code
    return Outcome(fault, _described(http2.streams), http2.send_window)


def theirs(data):
    """None if it objects to anything. It knows rules of HTTP's that gRPC has no need of."""
    config = h2.config.H2Configuration(
        client_side=False, validate_inbound_headers=False, normalize_inbound_headers=False
    )
    connection, streams = h2.connection.H2Connection(config), {}
    connection.max_inbound_frame_size = MAX_FRAME
    connection.increment_flow_control_window(CONNECTION_WINDOW - FIRST_WINDOW)
    try:
        events = connection.receive_data(data)
    except (h2.exceptions.ProtocolError, KeyError):  # The second is for an ORIGIN frame.
        return None
    for event in events:
        match event:
            case h2.events.RequestReceived():
                streams[event.stream_id] = _Stream(event.headers)
            case h2.events.DataReceived():
                streams[event.stream_id].data += event.data
            case h2.events.StreamEnded():
                streams[event.stream_id].ended = True
            case h2.events.StreamReset(remote_reset=True):
                del streams[event.stream_id]
            case h2.events.StreamReset() | h2.events.ConnectionTerminated():
                return None
    for number, stream in streams.items():
        stream.send_window = connection.streams[number].outbound_flow_control_window
    return Outcome(None, _described(streams), connection.outbound_flow_control_window)


def compare(reads):
    """The cuts change nothing, and what both accept means the same. Return whether both did."""
    whole = b"".join(reads)
    outcome = ours(reads)
    assert outcome == ours([whole])
    if outcome.fault is not None or (expected := theirs(whole)) is None:
        return False
    assert outcome == expected
    return True
