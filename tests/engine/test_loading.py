import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp


def test_a_folder_loads_as_float32_unless_asked(tmp_path):
    tiny.module("gpt2").half().save_pretrained(tmp_path)
    tiny.causal_tokenizer().save_pretrained(tmp_path)
    assert lp.load(tmp_path).dtype == torch.float32
    assert lp.load(tmp_path, dtype="bfloat16").dtype == torch.bfloat16
    assert lp.load(str(tmp_path), dtype="auto").dtype == torch.float16


def test_kind_and_context_length(causal_folder, masked_folder):
    assert lp.load(causal_folder).kind == "causal"
    assert lp.load(masked_folder).kind == "masked"
    assert lp.load(tiny.module("roberta", masked=True), tokenizer=tiny.masked_tokenizer()).context_length == 254
    unlimited = lp.load(tiny.module("mamba", max_position_embeddings=...), tokenizer=tiny.causal_tokenizer())
    assert unlimited.context_length is None
    assert lp.score(unlimited, "The").settings["window"] == 4096


def test_bert_through_a_causal_class_is_masked(masked, masked_folder):
    model = lp.load(transformers.AutoModelForCausalLM.from_pretrained(masked_folder))
    assert model.kind == "masked"
    assert_allclose(lp.score(model, "the sea").tokens.logprob, lp.score(masked, "the sea").tokens.logprob, atol=1e-5)


@pytest.mark.parametrize("leak", [lambda x: x + 0.01 * x.roll(-1, 1), lambda x: x + x.mean(1, keepdim=True)])
def test_a_causal_model_that_sees_the_future_is_refused(leak):
    module = tiny.module("gpt2")
    module.transformer.drop.register_forward_hook(lambda _, args, x: leak(x))
    with pytest.raises(lp.LogprobeError, match="change when later tokens do"):
        lp.load(module, tokenizer=tiny.causal_tokenizer())


def test_the_callers_objects_are_left_as_they_were():
    module, tokenizer = tiny.module("gpt2").train(), tiny.causal_tokenizer(padding_side="left")
    tokenizer.backend_tokenizer.enable_truncation(4)
    module.transformer.h[0].eval()

    def state():
        layers = [(id(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in module.modules()]
        backend = tokenizer.backend_tokenizer
        return (
            layers,
            backend.to_str(),
            backend.encode_special_tokens,
            tokenizer.pad_token,
            torch.get_rng_state().tolist(),
        )

    before = state()
    scores = lp.score(lp.load(module, tokenizer=tokenizer), ["Go.", STORY])
    assert state() == before
    assert_allclose(oracle.logprobs(scores, 1), oracle.causal(module.eval(), tokenizer, STORY), atol=1e-4)


@pytest.mark.parametrize("wrap", ["compile", "parallel", "patched forward"])
def test_wrapped_modules_in_training_mode(causal, wrap):
    module = tiny.module("gpt2").train()
    if wrap == "patched forward":  # as accelerate does for a device map
        inner = module.transformer
        inner.old_forward = inner.forward
        inner.forward = partial(lambda self, *args, **kwargs: self.old_forward(*args, **kwargs), inner)
    else:
        module = torch.compile(module) if wrap == "compile" else torch.nn.DataParallel(module)
    scores = lp.score(lp.load(module, tokenizer=causal.tokenizer), STORY)
    assert_allclose(scores.tokens.logprob, lp.score(causal, STORY).tokens.logprob, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda c: transformers.GPT2ForSequenceClassification(c), "no language-model head"),
        (lambda c: transformers.GPT2ForTokenClassification(c), "no language-model head"),
        (
            lambda c: transformers.T5Model(transformers.T5Config(vocab_size=99, d_model=8, num_layers=1)),
            "language-model head",
        ),
        (lambda c: transformers.BertModel(tiny.module("bert", masked=True).config), "language-model head"),
    ],
)
def test_other_kinds_of_model_are_refused_as_modules_and_as_folders(causal, tmp_path, make, message):
    module = make(causal.module.config.from_dict(causal.module.config.to_dict()))
    module.save_pretrained(tmp_path)
    for model in (module, tmp_path):
        with pytest.raises(lp.LogprobeError, match=message):
            lp.load(model, tokenizer=causal.tokenizer)


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "whole"),
        ("*.safetensors", b"cut off", "whole"),
        ("tokenizer*", None, "tokenizer"),
    ],
)
def test_a_damaged_folder(causal_folder, tmp_path, pattern, content, message):
    folder = shutil.copytree(causal_folder, tmp_path / "model")
    for file in folder.glob(pattern):
        file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(lp.LogprobeError, match=message):
        lp.load(folder)


def test_remote_code_does_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(lp.LogprobeError, match="trust_remote_code=True"):
        lp.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "int3"}, "dtype must be"), ({"device": "abacus"}, "Use cpu"), ({"device": "cuda:99"}, "Use cpu")],
)
def test_bad_options(causal_folder, options, message):
    with pytest.raises(lp.LogprobeError, match=message):
        lp.load(causal_folder, **options)


def test_a_token_that_the_model_lacks(causal):
    tokenizer = tiny.causal_tokenizer()
    module = tiny.module("gpt2", vocab_size=len(tokenizer))
    tokenizer.add_tokens(["zebra"])
    with pytest.raises(lp.LogprobeError, match="tokenizer"):
        lp.score(lp.load(module, tokenizer=tokenizer), "a zebra")


IMPATIENT = "import time; time.sleep = lambda seconds: None; from logprobe.__main__ import program; program()"


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status)
        if self.server.status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_CONNECT = do_GET


@pytest.mark.parametrize(
    ("offline", "status", "message"),
    [("0", 404, "Check the spelling"), ("1", 404, "can't be reached"), ("0", 403, "refused"), ("0", 429, "too many")],
)
def test_what_keeps_a_model_from_us_is_one_line_and_status_2(tmp_path, offline, status, message):
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        hub.status = status
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": offline,
        }
        command = [sys.executable, "-c", IMPATIENT, "score", "-t", "a", "-m", "nobody/gtp2"]
        ran = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        hub.shutdown()
    assert ran.returncode == 2
    (line,) = (line for line in ran.stderr.splitlines() if not line.startswith(("HTTP Error 429", "Retrying")))
    assert message in line


COMMIT = "c0ffee" * 6 + "c0de"
LOAD_TWO = """
import logprobe as lp
for name in ("nobody/base", "nobody/tuned"):
    model = lp.load(name)
    print(model.revision, lp.score(model, "tea").summary["logprob"])
"""


class FolderHub(BaseHTTPRequestHandler):
    """Serves each folder in `server.root` as the repository nobody/FOLDER, and lists what is downloaded."""

    def do_GET(self):
        repository, _, rest = self.path.partition("?")[0].partition("/nobody/")[2].partition("/")
        folder = self.server.root / repository
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        if rest.startswith("resolve/"):
            body = files.get(name := rest.split("/", 2)[2])
            self.server.sent += [f"{repository}/{name}"] * (self.command == "GET" and body is not None)
        elif rest.startswith("tree/"):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            body = json.dumps(tree).encode() if rest.count("/") == 1 else None
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": f"nobody/{repository}", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": hashlib.sha1(body).hexdigest()}
        for key, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body or b"")}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET


def test_only_what_is_needed_is_downloaded_and_then_serves_offline(causal, causal_folder, tmp_path):
    base = shutil.copytree(causal_folder, tmp_path / "base")
    for unused in ("pytorch_model.bin", "model.onnx", "README.md"):
        (base / unused).write_text("unused")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(str(causal_folder)), config)
    expected = [lp.score(model, "tea").summary["logprob"] for model in (causal, lp.load(tuned))]
    tuned.peft_config["default"].base_model_name_or_path = "nobody/base"
    tuned.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    with HTTPServer(("127.0.0.1", 0), FolderHub) as hub:
        hub.root, hub.sent = tmp_path, []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
        command = [sys.executable, "-c", LOAD_TWO]
        runs = [
            subprocess.run(command, env=env | {"HF_HUB_OFFLINE": on}, capture_output=True, text=True) for on in "01"
        ]
        hub.shutdown()
    for ran in runs:
        assert (ran.returncode, "Fetching" in ran.stderr) == (0, False), ran.stderr
        assert ran.stdout.split()[::2] == [COMMIT] * 2
        assert_allclose(list(map(float, ran.stdout.split()[1::2])), expected, atol=1e-4)
    needed = [f"base/{file.name}" for file in causal_folder.iterdir()]
    assert sorted(hub.sent) == sorted([*needed, "tuned/adapter_config.json", "tuned/adapter_model.safetensors"])


@pytest.mark.parametrize(
    ("status", "proxied", "revision"), [(503, False, None), (429, False, COMMIT), (403, True, None)]
)
def test_a_warm_cache_serves_at_once_when_the_hub_does_not(causal_folder, tmp_path, status, proxied, revision):
    cached = tmp_path / "models--nobody--base"
    shutil.copytree(causal_folder, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    if revision:
        (cached / ".no_exist" / COMMIT).mkdir(parents=True)
        (cached / ".no_exist" / COMMIT / "adapter_config.json").touch()
    program = f"""
from logprobe.engine.files import find_folder
_, commit = find_folder("nobody/base", {revision!r})
print(find_folder("nobody/base", commit)[1])
"""
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        hub.status = status
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{hub.server_port}"
        env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        env |= {"HF_ENDPOINT": f"http://{address}", "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        if proxied:
            env |= {"HF_ENDPOINT": f"https://{address}", "HTTPS_PROXY": f"http://{address}"}
        ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
        hub.shutdown()
    assert (ran.stdout.strip(), "Retrying" in ran.stderr) == (COMMIT, False), ran.stderr
