"""A small HTTP client whose connections a test can hold, leave unread, or hang up."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        [(key, message)] = self.json.items()
        assert key == "error"
        return message

    @property
    def events(self):
        *events, rest = self.body.decode().split("\n\n")
        assert rest == ""
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def data(self, name=None):
        assert self.status == 200, self.body
        [output] = [o for o in self.json["outputs"] if name in (None, o["name"])]
        return output["data"]


def given(name, data, datatype="FP32", shape=None):
    shape = [len(data)] if shape is None else shape
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def probe_body(request_id="", x=(1.0,), shape=None, **parameters):
    return {"id": request_id, "inputs": [given("x", x, shape=shape)], "parameters": parameters}


def read_answer(connection):
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


class Pending:
    """A request that has been sent."""

    def __init__(self, connection):
        self.connection = connection

    def answer(self):
        with closing(self.connection):
            return read_answer(self.connection)

    def hang_up(self):
        self.connection.close()


class Client:
    def __init__(self, port, tls=None):
        self.port = port
        self._tls = tls

    def connect(self):
        if self._tls:
            return http.client.HTTPSConnection(
                "localhost", self.port, timeout=60, context=self._tls
            )
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send(self, method, path, body=None, headers=None):
        connection = self.connect()
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, body, headers or {})
        return Pending(connection)

    def get(self, path, headers=None):
        return self.send("GET", path, None, headers).answer()

    def start(self, model, body, headers=None, route="infer"):
        return self.send("POST", f"/v2/models/{model}/{route}", body, headers)

    def infer(self, model, body, headers=None, route="infer"):
        return self.start(model, body, headers, route).answer()
