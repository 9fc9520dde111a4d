"""A viewer in its own process, whose hub is a mock on 127.0.0.1."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, _, rest = self.path.removeprefix("/").partition("/resolve/")
        name = rest.partition("/")[2]  # after "main" or the commit
        file = self.server.folder / name
        status, headers = 200, {"X-Repo-Commit": "0" * 40}
        if self.path.startswith("/api/models/some/slow"):
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        elif "some/gated" in repository:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif repository != "some/slow":
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif not file.is_file():
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        for key, value in (headers | {"ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            if name == "model.safetensors":
                self.server.may_go_on.wait(120)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def test_a_download_shows_its_progress_and_holds_nobody_up(causal_folder, tmp_path):
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    hub.folder = causal_folder
    hub.may_go_on = threading.Event()
    threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
    environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "120"}
    command = [sys.executable, "-m", "logprobe", "view", "-m", causal_folder, "--port", "0", "--no-browser"]
    viewer = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        address = next(word for line in viewer.stdout for word in line.split() if word.startswith("http://"))

        def events(model):
            body = {"text": "tea", "model": model}
            with httpx.stream("POST", address.replace("/?", "/api/score?"), json=body, timeout=120) as reply:
                yield from map(json.loads, reply.iter_lines())

        slow = events("some/slow")
        assert next(event for event in slow if "model.safetensors" in event["task"])["total"] > 0
        assert list(events(str(causal_folder)))[-1]["event"] == "summary"
        hub.may_go_on.set()
        assert "perplexity" in (last := list(slow)[-1]), last
        assert "No model named" in list(events("some/missing"))[-1]["error"]
        assert "is gated" in list(events("some/gated"))[-1]["error"]
    finally:
        hub.may_go_on.set()
        viewer.kill()
        viewer.communicate()
        hub.shutdown()
        hub.server_close()
