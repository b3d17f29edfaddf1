"""A bare HTTP/2 client that sends any frame, and grants window only when told to."""

import socket
import struct
from collections import defaultdict
from urllib.parse import unquote

from hpack import Decoder, Encoder
from tritonclient.grpc.service_pb2 import ModelInferRequest

from tests.support.server import PATIENCE

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    0,
    1,
    3,
    4,
    6,
    7,
    8,
    9,
)
END_STREAM = ACK = 1
END_HEADERS = 4


def frame(kind, flags, stream, body=b""):
    return struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body


GREETING = PREFACE + frame(SETTINGS, 0, 0)


def number(value):
    return value.to_bytes(4)


def message(payload, flag=0):
    return bytes([flag]) + number(len(payload)) + payload


def request(model, request_id="", **parameters):
    built = ModelInferRequest(model_name=model, id=request_id, raw_input_contents=[bytes(4)])
    built.inputs.add(name="x", datatype="FP32", shape=[1])
    for key, value in parameters.items():
        kind = "string_param" if isinstance(value, str) else "int64_param"
        setattr(built.parameters[key], kind, value)
    return message(built.SerializeToString())


def headers(stream, method, extra=None):
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"/inference.GRPCInferenceService/{method}",
        "content-type": "application/grpc",
    } | (extra or {})
    block = Encoder().encode([(*field, True) for field in fields.items()], huffman=False)
    return frame(HEADERS, END_HEADERS, stream, block)


def call(stream, method, body=b"\0\0\0\0\0", extra=None, end=True):
    return headers(stream, method, extra) + frame(DATA, END_STREAM if end else 0, stream, body)


class Wire:
    def __init__(self, server, greeting=GREETING):
        self.socket = socket.create_connection(("127.0.0.1", server.ports["grpc"]), PATIENCE)
        self._file = self.socket.makefile("rb")
        self._decoder = Decoder()
        self.send = self.socket.sendall
        self.data = defaultdict(bytes)
        self.fields = defaultdict(dict)
        self.granted = defaultdict(int)
        self.resets = {}
        self.goaways = []
        self.pongs = 0
        self.first_window = 65535
        self.send(greeting)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._file.close()
        self.socket.close()

    def read(self):
        """Take in one frame. False at the connection's end."""
        if not (head := self._file.read(9)):
            return False
        word, flags, stream = struct.unpack(">IBI", head)
        kind, body = word & 255, self._file.read(word >> 8)
        if kind == DATA:
            self.data[stream] += body
        elif kind == HEADERS:
            self.fields[stream].update(self._decoder.decode(body))
        elif kind == RST_STREAM:
            self.resets.setdefault(stream, int.from_bytes(body))
        elif kind == GOAWAY:
            self.goaways.append((*struct.unpack(">II", body[:8]), body[8:].decode()))
        elif kind == WINDOW_UPDATE:
            self.granted[stream] += int.from_bytes(body)
        elif kind == SETTINGS:
            self.first_window = dict(struct.iter_unpack(">HI", body)).get(4, self.first_window)
        elif kind == PING:
            self.pongs += flags & ACK
        return True

    def until(self, condition):
        while not condition():
            assert self.read(), f"the connection ended: {self.goaways}"

    def until_closed(self):
        while self.read():
            pass

    def sync(self):
        """Return once the server has seen all that was sent."""
        pongs = self.pongs
        self.send(frame(PING, 0, 0, bytes(8)))
        self.until(lambda: self.pongs > pongs)

    def status(self, stream):
        fields = self.fields[stream]
        self.until(lambda: "grpc-status" in fields)
        return int(fields["grpc-status"]), unquote(fields.get("grpc-message", ""))
