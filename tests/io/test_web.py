"""Redirects and changing files, on servers that the tests run on 127.0.0.1. tests/corpus/test_remote.py has more."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import logprobe as lp
from logprobe.io import web

BODY = b"text\nThe dog barks.\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        status, headers, body = self.server.answer()
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(web, "FIRST_WAIT", 0.001)
    servers = []

    def start(answer):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.answer, server.requests = answer, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return f"127.0.0.1:{server.server_port}", server.requests

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_password_stays_with_its_server(serve):
    other, seen_there = serve(lambda: (200, {}, BODY))
    first, seen_here = serve(lambda: (302, {"Location": f"http://{other}/b.csv"}, b""))
    assert list(lp.read(f"http://me:p%40ss@{first}/a b.csv")) == ["The dog barks."]
    assert (set(seen_here), set(seen_there)) == ({("/a%20b.csv", "Basic bWU6cEBzcw==")}, {("/b.csv", None)})


def test_a_file_that_changes_on_the_server(serve):
    host, seen = serve(lambda: (200, {"ETag": str(len(seen)), "Content-Length": len(BODY)}, BODY))
    with pytest.raises(lp.LogprobeError, match="changed on the server"):
        lp.read(f"http://{host}/a.csv")


def test_a_cut_reply_of_unknown_size(serve):
    host, seen = serve(lambda: (200, {"Transfer-Encoding": "chunked"}, b"5\r\ntext\n\r\n"))
    with pytest.raises(lp.LogprobeError) as caught:
        lp.read(f"http://{host}/a.csv")
    assert (caught.value.kind, len(seen)) == ("read failed", 1 + web.ATTEMPTS)


@pytest.mark.parametrize(("status", "n_requests"), [(403, 1), (503, web.ATTEMPTS)])
def test_only_a_passing_failure_is_tried_again(serve, status, n_requests):
    host, seen = serve(lambda: (status, {}, b""))
    with pytest.raises(lp.LogprobeError, match=f"HTTP Error {status}"):
        lp.read(f"http://{host}/a.csv")
    assert len(seen) == n_requests


def test_a_signature_stays_out_of_the_log(serve, caplog):
    host, _ = serve(lambda: (200, {}, BODY))
    with caplog.at_level("INFO"):
        lp.read(f"http://{host}/a.csv?signature=secret")
        httpx.get(f"http://{host}/of-other-code")
    assert "secret" not in caplog.text
    assert "of-other-code" in caplog.text
