"""Stand-ins for TensorRT-LLM's and vLLM's servers, whose shapes are taken from their source.

They run no model. Each keeps the account that matters here: which prompts' KV is still held.
"""

import hashlib
import hmac
import itertools
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROMPT = [1, 2]
USAGE = {"prompt_tokens": 2, "completion_tokens": 1, "total_tokens": 3}
API_KEY, SIGNING_KEY = "the-servers-key", "the-signing-key"


class BadRequest(Exception):
    pass


def check(condition, message):
    if not condition:
        raise BadRequest(message)


def choice_of(path, text, reason):
    content = {"message": {"role": "assistant", "content": text}} if "chat" in path else {}
    return {"index": 0, "finish_reason": reason} | (content or {"text": text})


class BackgroundServer(ThreadingHTTPServer):
    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class StandIn(BackgroundServer):
    """A request's `user` can say that it must go on "prefilling" or "decoding" until it is left."""

    def __init__(self):
        self.held, self.running, self.asked = set(), [], []
        self.numbers = itertools.count(1)
        super().__init__(_Handler)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, {})

    def do_POST(self):
        server = self.server
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.asked.append(fields)
        with suppress(OSError):
            try:
                check(self.headers["Authorization"] == f"Bearer {API_KEY}", "wrong key")
                if server.is_context(fields):
                    self._prefill(fields)
                else:
                    server.collect(self.path, fields, self.headers)
                    self._decode(fields)
            except BadRequest as error:
                self._answer(400, {"object": "error", "message": str(error), "code": 400})

    def _prefill(self, fields):
        check(not fields["stream"], "a context request cannot stream")
        check("stream_options" not in fields, "stream_options needs stream")
        if fields.get("user") == "prefilling":
            self._wait_for_hang_up("prefilling")
        else:
            self._answer(200, self.server.prefill(self.path, fields))

    def _decode(self, fields):
        whole = {"choices": [choice_of(self.path, "ab"[: fields.get("max_tokens")], "length")]}
        if fields.get("stream"):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(f"data: {json.dumps(whole)}\n\n".encode())
        if fields.get("user") == "decoding":
            self._wait_for_hang_up("decoding")
        elif fields.get("stream"):
            self.wfile.write(b"data: [DONE]\n\n")
        else:
            self._answer(200, whole)

    def _wait_for_hang_up(self, phase):
        self.server.running.append(phase)
        try:
            self.rfile.read(1)
        finally:
            self.server.running.remove(phase)

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class TensorRtLlmStandIn(StandIn):
    """It follows `openai_protocol.py`, `openai_disagg_service.py` and `disagg_auth.py`."""

    engine = "tensorrt-llm"
    private_field = "disaggregated_params"

    def is_context(self, fields):
        return fields["disaggregated_params"]["request_type"] == "context_only"

    def prefill(self, path, fields):
        number = fields["disaggregated_params"]["disagg_request_id"]
        check(2**40 <= number < 2**63, "a global id is outside its range")
        params = {"request_type": "context_only", "first_gen_tokens": [9], "ctx_usage": None}
        if fields.get("stop") == "a":
            choice = choice_of(path, "", "stop")
            params |= {"ctx_request_id": None, "disagg_request_id": None}
        else:
            self.held.add(number)
            choice = choice_of(path, "a", "length")
            params |= {"ctx_request_id": number, "disagg_request_id": number}
            params |= {"encoded_opaque_state": "c3RhdGU=", "ctx_info_endpoint": None}
        return {
            "choices": [choice | {"disaggregated_params": params}],
            "usage": USAGE,
            "prompt_token_ids": PROMPT if "chat" in path else [PROMPT],
        }

    def collect(self, path, fields, headers):
        params = fields["disaggregated_params"]
        signed = b'{"ctx_info_endpoint":null,"encoded_opaque_state":"c3RhdGU="}'
        signature = hmac.new(SIGNING_KEY.encode(), signed, hashlib.sha256).hexdigest()
        check(headers["x-trtllm-disagg-auth"] == f"sha256={signature}", "wrong signature")
        check(fields.get("stream") or not fields.get("stream_options"), "stream_options is refused")
        check(fields["prompt_token_ids" if "chat" in path else "prompt"] == PROMPT, "wrong prompt")
        check((params["request_type"], params["ctx_usage"]) == ("generation_only", USAGE), "params")
        self.held.remove(params["disagg_request_id"])


class VllmStandIn(StandIn):
    """It follows the scheduler of the `NixlConnector`, and `toy_proxy_server.py`."""

    engine = "vllm"
    private_field = "kv_transfer_params"

    def is_context(self, fields):
        return fields.get("kv_transfer_params", {}).get("do_remote_decode")

    def prefill(self, path, fields):
        most = fields.get("max_completion_tokens") or fields["max_tokens"]
        check(most == 1, "a context server would decode")
        check(fields.get("min_tokens", 0) <= most, "min_tokens must be at most max_tokens")
        reply = {"choices": [choice_of(path, "a", "length")], "kv_transfer_params": None}
        if fields.get("stop") == "a":
            return reply | {"choices": [choice_of(path, "", "stop")]}
        if fields.get("user") == "no connector":
            return reply
        self.held.add(number := next(self.numbers))
        params = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[number]],
            "remote_engine_id": "engine",
            "remote_request_id": f"cmpl-{number}",
            "remote_host": "127.0.0.1",
            "remote_port": self.server_port,
            "tp_size": 1,
        }
        return reply | {"kv_transfer_params": params}

    def collect(self, path, fields, headers):
        if params := fields.get("kv_transfer_params"):
            self.held.remove(params["remote_block_ids"][0][0])
