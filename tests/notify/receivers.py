"""Loopback webhook and SMTP servers that record what they receive."""

import email
import email.policy
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.streams.harness import SETTINGS


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class WebhookServer:
    """Accepts JSON at any path. It returns 503 for the destination names in `unavailable`."""

    def __init__(self):
        self.accepted = []
        self.rejected = []
        self.unavailable = set()
        webhooks = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                name = self.path.split("?")[0].split("/")[1]
                payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                is_unavailable = name in webhooks.unavailable
                (webhooks.rejected if is_unavailable else webhooks.accepted).append((name, payload))
                self.send_response(503 if is_unavailable else 200)
                self.send_header("Content-Length", "2")
                self.end_headers()
                self.wfile.write(b"ok")

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def get_url(self, name):
        return f"json://{self.address}/{name}/s3cret"

    def get_payloads(self, name):
        return [payload for destination, payload in self.accepted if destination == name]

    def get_messages(self, name):
        return [payload["message"] for payload in self.get_payloads(name)]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class SmtpServer:
    def __init__(self):
        self.mails = []
        self._controller = Controller(self, hostname="127.0.0.1", port=find_free_port())
        self._controller.start()
        self.url = f"mailto://127.0.0.1:{self._controller.port}?from=orcast@example.org&to=desk@example.org"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("unknown"):
            return "550 no such mailbox"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def close(self):
        self._controller.stop()


def write_notify_settings(directory, urls, routes):
    lines = [SETTINGS, "[notify.destinations]"]
    for name, url in urls.items():
        (directory / name).write_text(url + "\n")
        lines.append(f'{name} = {{ file = "{directory / name}" }}')
    (directory / "notify.toml").write_text("\n".join([*lines, routes]))
    return directory / "notify.toml"
