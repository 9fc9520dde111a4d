"""The three questions on what a real llama-server writes and scores."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import httpx
import pytest
import tiny
import tiny_files

import logprobe as lp

pytestmark = pytest.mark.needs("llama-server")


@pytest.fixture(scope="module")
def local():
    return lp.load(tiny_files.llama(), tokenizer=tiny.causal_tokenizer())


@pytest.fixture(scope="module")
def address(local, tmp_path_factory):
    path = tiny_files.write_gguf(tmp_path_factory.mktemp("served") / "tiny.gguf", local.module)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline --no-webui --threads 1 --ctx-size 512"
    command = [shutil.which("llama-server", path=tiny.PROGRAMS), "--model", path, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_its_replies_are_replayed_with_the_tokens_that_it_skips(address, local):
    request = {"prompt": [0, 9, 80], "n_predict": 60, "n_probs": 1, "post_sampling_probs": True, "return_tokens": True}
    request |= {"temperature": 0.7, "top_k": 40, "top_p": 1, "min_p": 0, "seed": 0, "ignore_eos": True}
    reply = json.loads(
        httpx.post(f"{address}/completion", json=request, trust_env=False).content.decode(errors="replace")
    )
    result = lp.replay(local, [{"request": request, "reply": reply}])
    assert result.tokens.token_id.tolist() == reply["tokens"]
    assert result.tokens.gap.isna().any()
    assert (result.summary["causes"], result.summary["top_k"]) == (["temperature", "truncation"], 40)


def test_attribution_and_replay_through_it(address, local):
    served = lp.load(address, tokenizer=local.tokenizer)
    asked = ("The ferry left.", ["The ferry left at dawn.", "She drank tea."])
    found, expected = (lp.attribute(model, *asked, question="Who left?", chat=False) for model in (served, local))
    assert found.table.delta_bits.tolist() == pytest.approx(expected.table.delta_bits.tolist(), abs=0.1)
    tokens = lp.score(local, "She drank tea on the deck while the football team slept.", context="The").tokens
    rollout = {"prompt_ids": local.tokenizer("The").input_ids, "completion_ids": tokens.token_id.tolist()}
    assert lp.replay(served, [rollout | {"logprobs": tokens.logprob.tolist()}]).summary["causes"] == ["start token"]
