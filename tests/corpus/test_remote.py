"""Files on servers that the tests run on 127.0.0.1."""

import base64
import gzip
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pandas as pd
import pytest
from samples import sentences

import logprobe as lp
from logprobe.io import web as retries
from logprobe.io.names import without_secrets

TEXTS = sentences(120, 5)
LINES = "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(TEXTS)).encode()
SECRET = "s3cr3t"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server.site
        site.n_requests += 1
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        if site.busy and site.n_requests % 3 == 1:
            return self.reply(429, b"", {"Retry-After": "0"})
        if url.path.startswith("/moved"):
            return self.reply(302, b"", {"Location": self.path.removeprefix("/moved")})
        if site.signature not in (None, *query.get("Signature", ()), self.headers.get("Authorization")):
            return self.reply(403, b"", {})
        if "list-type" in query:
            return self.reply(200, self.listing(query.get("prefix", [""])[0]), {})
        if url.path not in site.files:
            return self.reply(404, b"", {})
        body = site.files[url.path]
        headers = {"ETag": f'"{len(body)}"'}
        if site.says_gzip and "gzip" in self.headers.get("Accept-Encoding", ""):
            headers["Content-Encoding"] = "gzip"
        if not (site.has_ranges and (asked := self.headers.get("Range"))):
            return self.reply(200, body, headers)
        first, _, last = asked.removeprefix("bytes=").partition("-")
        part = body[int(first) : int(last or len(body)) + 1]
        self.reply(
            206,
            part,
            headers | {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}"},
            int(first),
        )

    do_HEAD = do_GET

    def reply(self, status, body, headers, offset=0):
        site = self.server.site
        self.send_response(status)
        for name, value in (headers | ({"Content-Length": len(body)} if site.tells_length else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: site.most_a_reply][: max(0, site.ends_at - offset)])

    def listing(self, prefix):
        files = {path.removeprefix("/bucket/"): body for path, body in self.server.site.files.items()}
        entry = '<Contents><Key>{0}</Key><Size>{1}</Size><ETag>"{1}"</ETag></Contents>'
        entries = [entry.format(key, len(body)) for key, body in files.items() if key.startswith(prefix)]
        return f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>".encode()

    def log_message(self, *args):
        pass


@pytest.fixture
def site(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.001)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *args: None  # a client may hang up
    server.site = SimpleNamespace(
        address=f"http://127.0.0.1:{server.server_port}",
        files={"/a.jsonl": LINES},
        **dict.fromkeys(["busy", "says_gzip"], False),
        **dict.fromkeys(["has_ranges", "tells_length"], True),
        **dict.fromkeys(["most_a_reply", "ends_at"], 10**9),
        signature=None,
        n_requests=0,
    )
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server.site
    server.shutdown()
    server.server_close()


def as_parquet():
    pd.DataFrame({"text": TEXTS}).to_parquet(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("path", "habits"),
    [
        ("/a.jsonl", {"says_gzip": True, "files": {"/a.jsonl": gzip.compress(LINES)}}),
        ("/a.jsonl", {"busy": True}),
        ("/a.jsonl", {"has_ranges": False}),
        ("/a.parquet", {"has_ranges": False, "tells_length": False, "files": {"/a.parquet": as_parquet()}}),
        ("/a.parquet", {"files": {"/a.parquet": as_parquet()}}),
        ("/moved/a.jsonl", {}),
        ("/a.jsonl", {"most_a_reply": 1000}),
    ],
)
def test_every_document_arrives(causal, site, path, habits):
    vars(site).update(habits)
    summary = lp.score_corpus(causal, site.address + path, "out", shard_bytes=3000)
    assert list(pd.read_parquet("out").text) == TEXTS
    assert summary["n_set_aside"] == 0
    assert list(lp.read(site.address + path, column="text")) == TEXTS


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_short_read_is_an_error(causal, site, has_ranges):
    site.has_ranges = has_ranges
    site.ends_at = LINES.index(b"\n", 2000) + 1
    with pytest.raises(lp.LogprobeError, match=f"cut after {site.ends_at:,} of {len(LINES):,} bytes"):
        lp.score_corpus(causal, site.address + "/a.jsonl", "out")
    with pytest.raises(lp.LogprobeError, match="is not there"):
        lp.read(site.address + "/b.jsonl")


@pytest.mark.parametrize(
    "form", ["http://{host}/a.jsonl?Expires=1&Signature={secret}", "http://me:{secret}@{host}/a.jsonl"]
)
def test_a_secret_is_neither_kept_nor_shown_and_may_be_renewed(cli, typed, site, tmp_path, form):
    def granted(secret):
        site.signature = secret if "?" in form else "Basic " + base64.b64encode(f"me:{secret}".encode()).decode()
        return form.format(host=site.address.removeprefix("http://"), secret=secret)

    first = granted(SECRET)
    runs = [cli("corpus", first, "-o", "out", "--shard-bytes", 3000), cli("score", first, "--save", "run")]
    (tmp_path / "out/part-000001.parquet").unlink()
    second = granted(SECRET + "2")
    runs += [cli("corpus", first, "-o", "out"), cli("corpus", second, "-o", "out")]
    runs += [typed(["filter", "out", "-o", "kept", *more]) for more in ([], ["--inputs", second])]
    assert [ran.status for ran in runs] == [0, 0, 2, 0, 2, 0]
    assert "403" in runs[2].err
    assert (tmp_path / "kept/a.jsonl").read_bytes() == LINES
    assert not any(SECRET in ran.out + ran.err for ran in runs)
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(SECRET in name for name in pd.read_parquet("out").file)


def test_what_is_left_of_an_address():
    assert without_secrets("zip://a.txt::https://t0ken@h/a.zip?id=7&sig=x") == "zip://a.txt::https://h/a.zip?id=7"
    assert without_secrets("at 'sftp://me:pw@h/a?.txt' or sftp://me@h/b") == "at 'sftp://h/a?.txt' or sftp://me@h/b"


def test_a_bucket(causal, site, monkeypatch):
    settings = {"ENDPOINT_URL": site.address, "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "here"}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    site.files = {"/bucket/data/a.jsonl": LINES, "/bucket/data/b.jsonl.gz": gzip.compress(LINES)}
    lp.score_corpus(causal, "s3://bucket/data/", "out", shard_bytes=3000)
    assert list(pd.read_parquet("out").text) == TEXTS * 2
    lp.filter_corpus("out", "kept", drop_duplicates=True)
    assert list(lp.read("kept")) == list(dict.fromkeys(TEXTS))
