"""A fake OpenAI-compatible server on loopback."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class CompletionHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.paths.append(self.path)
        self.server.response_gate.wait()
        request = self.server.requests[-1]
        response_body = self.server.response_body
        if not isinstance(response_body, bytes):
            content = response_body if isinstance(response_body, str) else json.dumps(response_body)
            response_body = json.dumps(self.build_completion(request, content)).encode()
        with suppress(ConnectionError):
            self.send_response(400 if self.server.rejected_options & request.keys() else self.server.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            if self.server.seconds_per_byte:
                self.write_slowly(response_body)
            else:
                self.wfile.write(response_body)

    def build_completion(self, request, content):
        """Build a response like Ollama's, which may spend every token on thinking or silently truncate the prompt."""
        token_count = sum(len(message["content"]) for message in request["messages"]) // 4
        usage = {
            "prompt_tokens": token_count
            if token_count <= self.server.context_tokens
            else self.server.context_tokens // 2 + 2
        }
        if self.server.is_thinking(request):
            return {"choices": [{"message": {"content": ""}, "finish_reason": "length"}], "usage": usage}
        return {"choices": [{"message": {"content": content}}], "usage": usage}

    def write_slowly(self, response_body):
        for byte in response_body:
            self.wfile.write(bytes([byte]))
            time.sleep(self.server.seconds_per_byte)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    """A server that returns `response_body`. `config_path` is a settings file that points to it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), CompletionHandler) as server:
        server.requests = []
        server.paths = []
        server.response_body = {}
        server.status = 200
        server.rejected_options = set()
        server.context_tokens = 4096
        server.is_thinking = lambda request: False
        server.seconds_per_byte = 0
        server.response_gate = threading.Event()
        server.response_gate.set()
        server.config_path = tmp_path / "notes.toml"
        server.config_path.write_text(
            f'[notes]\nendpoint = "http://127.0.0.1:{server.server_port}/v1"\nmodel = "m"\n'
            f'cache = "{tmp_path / "cache"}"\nplans = ["Orchidopexy", "Circumcision"]\n'
            'fields = {testis = "where the testis lies", prepuce = "the foreskin"}\n'
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.response_gate.set()
        server.shutdown()
