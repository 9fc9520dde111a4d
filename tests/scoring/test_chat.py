import json

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
from numpy.testing import assert_allclose

import logprobe as lp
from logprobe.engine.torch.pretrained import load_pretrained_tokenizer
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.turns import render_turns
from logprobe.inputs.tokens.vocabulary import Vocabulary

TURNS = "{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}</s>{% endfor %}"
CHAT = [
    {"role": "user", "content": "The keys"},
    {"role": "assistant", "content": " The keys "},
    {"role": "user", "content": "Go on"},
    {"role": "assistant", "content": "She drank tea"},
]


CALL = {"role": "assistant", "content": "Wait", "tool_calls": [{"name": "find", "arguments": {"what": "keys"}}]}
RESULT = {"role": "tool", "content": "here"}


def chat_model(causal, template):
    return lp.load(causal.module, tokenizer=tiny.causal_tokenizer(chat_template=template))


@pytest.mark.parametrize("opening", ["", "<s>"])
@pytest.mark.parametrize("eos", [False, True])
def test_only_the_assistants_turns_are_scored_under_the_template(causal, opening, eos):
    model = chat_model(causal, opening + TURNS)
    string = model.tokenizer.apply_chat_template(CHAT, tokenize=False)
    encoding = model.tokenizer(string, return_offsets_mapping=True)
    turns = [(string.rindex("The keys"), 8), (string.index("She"), 13)]
    whole = oracle.predictions(model.module, encoding.input_ids, start=())
    expected = [
        whole[i][token].item()
        for i, (token, (start, _)) in enumerate(zip(encoding.input_ids, encoding.offset_mapping, strict=True))
        if any(at <= start < at + length + eos for at, length in turns)
    ]
    scores = lp.score(model, CHAT, eos=eos)
    assert_allclose(scores.tokens.logprob, expected, atol=1e-4)
    assert scores.words.word.tolist() == ["The", "keys", "She", "drank", "tea"]
    assert scores.texts.n_bytes.tolist() == [8 + 13]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_column_of_conversations(causal, tmp_path, suffix):
    model, path = chat_model(causal, TURNS), tmp_path / f"a.{suffix}"
    frame = pd.DataFrame({"id": ["a", "b", "c"], "dialogue": [CHAT, CHAT[:1], CHAT[:2]]})
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif suffix == "parquet":
        frame.to_parquet(path)
    else:
        frame.assign(dialogue=frame.dialogue.map(json.dumps)).to_csv(path, index=False)
    rows = lp.score(model, lp.read(path)).rows
    assert_allclose(rows.logprob, lp.score(model, list(frame.dialogue)).texts.logprob)
    assert rows.logprob.isna().tolist() == [False, True, False]


def test_a_published_template_and_a_marker_typed_in_a_message():
    tokenizer = load_pretrained_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct", None, False)
    vocabulary = Vocabulary(tokenizer)
    plain = render_turns(vocabulary, Documents([], conversations=[Conversation(CHAT)]), "SmolLM2", end_of_turn=False)
    assert plain.encoded.ids.tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"][:-2]
    with_marker = Conversation([*CHAT[:3], {"role": "assistant", "content": "a <|im_end|> b"}])
    typed = render_turns(vocabulary, Documents([], conversations=[with_marker]), "SmolLM2", False).encoded
    assert (typed.ids == tokenizer.eos_token_id).sum() == (plain.encoded.ids == tokenizer.eos_token_id).sum()
    assert tokenizer.decode(typed.ids[typed.own]).endswith("a <|im_end|> b")


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, CHAT, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", CHAT, "roles must alternate"),
        (
            TURNS.replace("in messages", "in messages if m.role != 'tool'"),
            [CHAT[0], RESULT, CHAT[1]],
            "leave out message 1",
        ),
        (TURNS, [CHAT[0], CALL | {"content": None}], "writes no tool calls"),
        (TURNS, [CHAT[0], {"role": "tutor", "content": "Go"}, CHAT[1]], "unknown role 'tutor'"),
        (TURNS, [{"role": "user", "content": [{"type": "video", "url": "a.mp4"}]}, CHAT[1]], "type 'video'"),
        (TURNS, [CHAT[0], {"role": "assistant", "text": "Go"}], 'without a "content"'),
        (TURNS, CHAT[:1], "the roles here are 'user'"),
        (TURNS, [{"role": "user", "content": 5}], "not text"),
    ],
)
def test_what_cannot_be_scored(causal, template, messages, message):
    with pytest.raises(lp.LogprobeError, match=message):
        lp.score(chat_model(causal, template), messages)


def test_the_end_of_a_turn_belongs_to_that_turns_last_word(causal):
    tokens = lp.score(chat_model(causal, TURNS), CHAT, eos=True).tokens
    assert tokens.word_index[tokens.start == tokens.end].tolist() == [1, 4]


@pytest.mark.parametrize("cell", [CHAT, np.array(CHAT)], ids=["list", "array"])
def test_conversations_that_pandas_wrote_to_csv(cell, tmp_path):
    pd.DataFrame({"id": [1], "messages": [cell]}).to_csv(tmp_path / "a.csv", index=False)
    assert list(lp.read(tmp_path / "a.csv")) == [CHAT]


@pytest.mark.parametrize("role", ["model", "gpt", "ChatGPT", "bing", "bard"])
def test_other_names_for_the_assistant(causal, role):
    assert lp.score(chat_model(causal, TURNS), [CHAT[0], {"from": role, "value": "Go"}]).texts.text[0] == "Go"


@pytest.mark.parametrize("bos_token", ["<|im_start|>", None])
def test_plain_text_starts_a_document_and_a_rendered_chat_starts_as_it_is(bos_token):
    tokenizer = load_pretrained_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct", None, False)
    tokenizer.bos_token = bos_token  # Qwen's has none, and its EOS ends a turn
    module = tiny.module("llama", vocab_size=len(tokenizer), bos_token_id=1, pad_token_id=2)
    model = lp.load(module, tokenizer=tokenizer)
    plain = lp.score(model, "Rain fell.")
    assert plain.settings["start_token"] == "<|endoftext|>"
    assert_allclose(plain.tokens.logprob, oracle.causal(module, tokenizer, "Rain fell.", start=(0,)), atol=1e-4)
    prompt = tokenizer.apply_chat_template(CHAT[:-1], tokenize=False, add_generation_prompt=True)
    rendered = lp.score(model, CHAT[-1]["content"], context=prompt, markers=True, eos=True)
    assert rendered.texts.logprob[0] == pytest.approx(lp.score(model, CHAT).turns.logprob.iloc[-1], abs=1e-3)
