"""What a model has seen and written by the end of each of its turns, according to its own chat template."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise, takewhile
from os.path import commonprefix
from typing import Any, TypeVar

from logprobe.core.errors import LogprobeError, Place, first_line
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.messages import MARKS, MEDIA, REASONING_KEYS, Message

Form = Callable[[Message], Message]  # rewrites a message as some templates want it
Found = TypeVar("Found")

# A template that writes today's date gets a fixed one, so that scores don't change overnight.
DATE = datetime(2024, 7, 26)  # the one that Llama 3.1's template falls back on

_FIELDS = {f"%{letter}": DATE.strftime(f"%{letter}") for letter in "aAbBcdDeFfHIjmMpRSTuUwWxXyYzZ"}
_FIELDS |= {f"%-{letter}": _FIELDS[f"%{letter}"].lstrip("0") or "0" for letter in "dHIjmMS"}
# transformers passes no function to a template, so this one is written in the template's own language.
_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{field}', '{value}')" for field, value in _FIELDS.items())
    + " }}{% endmacro %}\n"
)

_STAND_IN = "\ue000{}\ue001"  # private-use characters, which no template writes
_THINK, _THOUGHT = "<think>", "</think>"
_NO_TURN_MARKER = re.compile(r"</?s>|</?think>|<[be]os>|<\|(?:endoftext|startoftext|begin_of_text|end_of_text)\|>")
_ASSIGNMENT = re.compile(r"set\s+([\w.]+)\s*=\s*(.*?)\s*-?%\}", re.DOTALL)  # to a variable, or a namespace's field
_COUNTING = re.compile(r"\b(?:length|count|index0?)\b")
_CONSTANT = re.compile(r"""(?i:true|false|none)|['"]\w*['"]""")
_FEW_TURNS = 16  # up to which it costs no more to render every turn after all that comes before it


@dataclass(frozen=True)
class Turn:
    """Where a turn lies in a rendered dialogue. The model wrote `start:end`, and then the end marker `end:stop`."""

    message: int  # its place in the conversation
    start: int
    end: int
    stop: int
    left_out: frozenset[str]  # what the template has passed over in it


@dataclass(frozen=True)
class Dialogue:
    """A string that the model reads without a break, up to the end of the last of the turns in it."""

    string: str
    turns: list[Turn]


class RefusedConversation(LogprobeError):
    """The fault lies with one conversation, and others may be scored."""


class _Refused(Exception):
    """The template can't take the messages in this form. The message says why."""


class ChatTemplate:
    """A tokenizer's chat template. Each method also returns what the template leaves out, such as "reasoning"."""

    def __init__(self, tokenizer: Any, marker_names: list[str], takes_media: bool = False) -> None:
        self._tokenizer = tokenizer
        self._takes_media = takes_media  # it is a processor's template
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        markers = sorted({*added, *marker_names}, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")

    def dialogues(self, conversation: Conversation, place: Place) -> tuple[list[Dialogue], set[str]]:
        """Return the turns to score. They are in one dialogue, unless the template rewrites earlier turns."""
        return self._in_best_form(_Renderer.dialogues, conversation, place) if conversation.turns else ([], set())

    def prompt(self, conversation: Conversation, place: Place) -> tuple[str, set[str]]:
        """Return the string up to where the model would go on: in the assistant's last message, or else in a new one.

        Before a new message, the string ends with a space if the template puts one before a reply.
        """
        return self._in_best_form(_Renderer.prompt, conversation, place) if conversation.messages else ("", set())

    def turn_markers(self) -> list[str]:
        """Return what the template writes around turns, without the tokens that may frame any document."""
        question = _STAND_IN.format(0)
        for form in _FORMS:
            with suppress(_Refused):
                renderer = _Renderer(self._tokenizer, self._marker, form, Conversation([]))
                head, tail = renderer.around([{"role": "user", "content": question}])
                markers = [found for found in self._marker.findall(head + tail) if not _NO_TURN_MARKER.fullmatch(found)]
                between = head.rpartition(question)[2].strip()  # Llama 2's [/INST] is no token
                return list(dict.fromkeys(markers or [between] * any(map(str.isalpha, between))))
        return []

    def _in_best_form(
        self, render: "Callable[[_Renderer], tuple[Found, set[str]]]", conversation: Conversation, place: Place
    ) -> tuple[Found, set[str]]:
        """Render with the first form of messages that loses nothing, or else with the one that loses least."""
        if not self._takes_media and any(MEDIA in message for message in conversation.messages):
            wording = "{place:capital} has an image or a recording, and only text is taken here. Leave it out."
            raise RefusedConversation(wording, kind="refused conversation", place=place)
        results = []
        reasons = []
        for form in (_in_parts,) if self._takes_media else _FORMS:
            try:
                results.append(render(_Renderer(self._tokenizer, self._marker, form, conversation)))
            except _Refused as error:
                reasons.append(str(error))
            if results and not results[-1][1]:
                break
        if not results:
            wording = "The chat template refuses {place}: {reason}. Correct it."
            raise RefusedConversation(wording, kind="refused conversation", place=place, reason=reasons[0])
        return min(results, key=lambda each: len(each[1]))


@dataclass(frozen=True)
class _Renderer:
    """Runs the template on parts of one conversation, with its messages in one form."""

    tokenizer: Any
    marker: re.Pattern[str]  # finds any added token
    form: Form
    conversation: Conversation

    def prompt(self) -> tuple[str, set[str]]:
        messages = self.conversation.messages
        left_out = self._check_messages(messages)
        if messages[-1]["role"] == "assistant":
            return self.around(messages[:-1])[0] + messages[-1]["content"], left_out
        head, _ = self.around(messages)
        return self._opening(messages, self._has_generation_prompt()).rstrip(" ") + " " * head.endswith(" "), left_out

    def dialogues(self) -> tuple[list[Dialogue], set[str]]:
        messages = self.conversation.messages
        numbers = self.conversation.turns
        left_out = self._check_messages(messages[: numbers[-1] + 1])
        has_prompt = self._has_generation_prompt()
        _, tail = self.around(messages[: numbers[0]])

        def last_turn(some: list[Message]) -> Dialogue:
            return self._last_turn(some, has_prompt, tail)

        dialogues = []
        with suppress(_Refused):
            if len(numbers) > _FEW_TURNS and self._has_steady_prompt(numbers):
                dialogues = _splice_turns(messages, numbers, last_turn)
        dialogues = dialogues or _render_every_turn(messages, numbers, last_turn)
        return dialogues, left_out.union(*(turn.left_out for each in dialogues for turn in each.turns))

    def around(self, before: list[Message]) -> tuple[str, str]:
        """Return what the template writes before and after the words of a plain reply to those messages."""
        stand_in = _STAND_IN.format("")
        head, found, tail = self._render([*before, {"role": "assistant", "content": stand_in}]).rpartition(stand_in)
        if not found or (self.form is _in_parts and head.endswith('"text": "')):
            raise _Refused("it writes no message of an assistant")
        return head, tail

    def _source(self) -> str:
        source = self.tokenizer.get_chat_template(None, self.conversation.tools)
        return _MACRO + source if "strftime_now" in source else source

    def _render(self, messages: list[Message], opens_turn: bool = False) -> str:
        try:
            rendered = self.tokenizer.apply_chat_template(
                list(map(self.form, messages)),
                tools=self.conversation.tools,
                tokenize=False,
                add_generation_prompt=opens_turn,
                chat_template=self._source(),
                **self.conversation.options,
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise _Refused(first_line(error)) from error
        return str(rendered)

    def _without_tools(self) -> "_Renderer":
        return replace(self, conversation=replace(self.conversation, tools=None))

    def _has_generation_prompt(self) -> bool:
        question = [{"role": "user", "content": "?"}]
        bare = self._without_tools()
        return bare._render(question, opens_turn=True) != bare._render(question)

    def _has_steady_prompt(self, numbers: list[int]) -> bool:
        """Tell whether each of these turns gets the same generation prompt if the earlier turns are left out.

        An earlier turn's prompt doesn't show in the whole dialogue, so `_splice_turns` can't check it. The template's
        last part, which writes it, must count nothing and remember only flags, and the prompt must follow just from
        the role of the message before it.
        """
        source = self._source()
        ending = source[min(source.rfind("endfor"), source.rfind("add_generation_prompt")) :]
        names = set(re.findall(r"\w+(?:\.\w+)?", ending))
        read = [(name, value) for name, value in _ASSIGNMENT.findall(source) if name in names]
        remembers = any("." in name and not _CONSTANT.fullmatch(value) for name, value in read)
        if remembers or any(map(_COUNTING.search, [ending, *(value for _, value in read)])):
            return False
        messages = self.conversation.messages
        head = _head(messages)
        prompts: dict[str, str] = {}  # by the role of the message that they follow
        for previous, number in pairwise(numbers):
            before = head + messages[previous:number]
            opening = self._render(before, opens_turn=True)
            prompt = opening.removeprefix(commonprefix([opening, self._render(before)]))  # noqa: RUF071
            if prompts.setdefault(before[-1]["role"], prompt) != prompt:
                return False
        return True

    def _opening(self, before: list[Message], has_prompt: bool) -> str:
        """Return what the model is given to write its next turn."""
        if has_prompt and before:
            return self._render(before, opens_turn=True)
        head, _ = self.around(before)
        given = self._render(before) if before else ""
        # Llama 2's and Mistral's end with the question, and the model writes the space that follows.
        return given if given and head.rstrip(" ")[-4:] == given.rstrip(" ")[-4:] else head

    def _last_turn(self, messages: list[Message], has_prompt: bool, tail: str) -> Dialogue:
        """Return the last message as a turn after all the others. `tail` is what follows a plain reply."""
        left_out = set()
        given = opening = self._opening(messages[:-1], has_prompt)
        whole = self._render(messages)
        if not whole.startswith(opening):
            opening, whole = self._rejoin(given, whole, messages, has_prompt)
            if has_prompt and opening.rstrip() != given.rstrip():
                left_out.add("a part of its own generation prompt")
        end, stop = self._find_end_marker(whole, len(opening), tail)
        if end == stop:
            whole = self._until_next_role(whole, messages)
            stop = len(whole) if self.marker.search(whole, end) else stop
        written = whole[len(opening) : end]
        if messages[-1].get("tool_calls") and not written.strip():
            raise _Refused(f"it writes no tool calls, and message {len(messages) - 1} is nothing else")
        if "".join(_split_reasoning(messages[-1])[0].split()) not in "".join(written.split()):
            left_out.add("reasoning")
        return Dialogue(whole[:stop], [Turn(len(messages) - 1, len(opening), end, stop, frozenset(left_out))])

    def _until_next_role(self, whole: str, messages: list[Message]) -> str:
        """Return the dialogue with the marker that opens the next message, by which models such as GLM end a turn."""
        role = "tool" if messages[-1].get("tool_calls") else "user"
        with suppress(_Refused):
            longer = self._render([*messages, {"role": role, "content": "?"}])
            found = self.marker.search(longer, len(whole))
            if found and longer.startswith(whole) and not longer[len(whole) : found.start()].strip():
                return longer[: found.end()]
        return whole

    def _rejoin(self, opening: str, whole: str, messages: list[Message], has_prompt: bool) -> tuple[str, str]:
        """Return the prompt, and the prompt with the turn, where the template doesn't write one after the other."""
        *before, message = messages
        head, tail = self.around(before)
        start = len(commonprefix([head, whole]))  # noqa: RUF071
        thought, answer = _split_reasoning(message)
        if opening.rstrip().endswith(_THINK) and thought:  # it has the model reason, but drops that from a dialogue
            written = f"{thought}\n{_THOUGHT}\n\n{answer}"
            if _THOUGHT in message["content"]:
                written = message["content"].split(_THINK, 1)[-1].lstrip("\n")
            if message.get("tool_calls"):
                tail = whole[start:].lstrip().removeprefix(answer)
            return opening, opening + written + tail
        if not has_prompt and not head[start:].strip():  # Mistral's moves the system message to the last question
            if not opening.endswith(" "):
                start = min(start, len(head.rstrip(" ")))
            return opening, opening + whole[start:]
        return whole[:start], whole

    def _find_end_marker(self, whole: str, start: int, tail: str) -> tuple[int, int]:
        """Return the span of the marker that ends the last turn. A tool call may have another than a plain reply."""
        if whole.endswith(tail) and len(whole) - len(tail) >= start:
            after = len(whole) - len(tail)
            found = self.marker.search(whole, after)
            return found.span() if found else (after, after)
        last = list(self.marker.finditer(whole, start))[-1:]
        if last and not whole[last[0].end() :].strip():
            return last[0].span()
        return len(whole), len(whole)

    def _check_messages(self, messages: list[Message]) -> set[str]:
        """Refuse a template that skips one of the messages, and return what else of them it passes over."""
        marked = list(messages)
        for i, message in enumerate(messages):
            if message["content"].strip():
                marked[i] = message | {"content": _STAND_IN.format(i)}
        string = self._render(marked)
        written = set(re.findall(_STAND_IN.format(r"(\d+)"), string))
        if "\\ue000" in string:  # as JSON
            written |= set(re.findall(r"\\ue000(\d+)", string))
        left_out = set()
        for i, message in enumerate(messages):
            if message["content"].strip() and str(i) not in written:
                if message.get("tool_calls"):
                    left_out.add("the words beside a tool call")
                elif not self._shows_while_last(marked[: i + 1]):
                    raise _Refused(f"it would leave out message {i}, of the role {message['role']!r}")
        called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
        if any(name not in string for name in called):
            left_out.add("tool calls")
        if self.conversation.tools and string == self._without_tools()._render(marked):
            left_out.add("the column 'tools'")
        return left_out

    def _shows_while_last(self, marked: list[Message]) -> bool:
        """Tell whether the last message is written as long as no later question has come."""
        question = [{"role": "user", "content": "?"}] * (marked[-1]["role"] == "system")
        return marked[-1]["content"] in self._render(marked + question)


def _render_every_turn(
    messages: list[Message], numbers: list[int], last_turn: Callable[[list[Message]], Dialogue]
) -> list[Dialogue]:
    """Render each turn after all that comes before it. This defines the turns, and takes quadratic time."""
    dialogues: list[Dialogue] = []
    for number in numbers:
        own = last_turn(messages[: number + 1])
        if dialogues and own.string.startswith(dialogues[-1].string):
            own = Dialogue(own.string, dialogues.pop().turns + own.turns)
        dialogues.append(own)
    return dialogues


def _splice_turns(
    messages: list[Message], numbers: list[int], last_turn: Callable[[list[Message]], Dialogue]
) -> list[Dialogue]:
    """Find in linear time what `_render_every_turn` would, or return nothing if the template doesn't allow it.

    Each turn is rendered after just the first question and the turn before it, and what it adds there is appended to
    the dialogue. The result must equal a full rendering at turns 1, 2, 4, 8…, and at the last turn of each sort, such
    as the last tool call. A template that rewrites earlier turns, or numbers them, fails that.
    """
    head = _head(messages)
    first = last_turn(messages[: numbers[0] + 1])
    pieces = [first.string]
    turns = list(first.turns)
    for previous, number in pairwise(numbers):
        before = last_turn([*head, messages[previous]]).string
        after = last_turn(head + messages[previous : number + 1])
        if not after.string.startswith(before):
            return []
        pieces.append(after.string[len(before) :])
        shift = turns[-1].stop - len(before)
        turn = after.turns[0]
        turns.append(Turn(number, turn.start + shift, turn.end + shift, turn.stop + shift, turn.left_out))
    string = "".join(pieces)
    last_of_sort = {_sort_of_turn(messages, turn.message): turn for turn in turns}
    checked = {*last_of_sort.values(), *(turns[2**power] for power in range((len(turns) - 1).bit_length()))}
    is_exact = all(last_turn(messages[: turn.message + 1]) == Dialogue(string[: turn.stop], [turn]) for turn in checked)
    return [Dialogue(string, turns)] if is_exact else []


def _sort_of_turn(messages: list[Message], number: int) -> tuple[Any, ...]:
    """Return what templates branch on when a turn is the last: the role before it, its fields, and its reasoning."""
    message = messages[number]
    fields = frozenset(key for key, value in message.items() if value)
    return messages[number - 1]["role"], fields, _THOUGHT in message["content"]


def _head(messages: list[Message]) -> list[Message]:
    """Return the messages before the assistant's first."""
    return list(takewhile(lambda message: message["role"] != "assistant", messages))


def _split_reasoning(message: Message) -> tuple[str, str]:
    """Return a message's reasoning, from its own field or from the content, and the rest of the content."""
    before, found, after = message["content"].rpartition(_THOUGHT)
    inside = before.split(_THINK, 1)[-1] if found else ""
    return (message.get(REASONING_KEYS[0]) or inside).strip(), after.lstrip("\n") if found else after


def _as_openai(message: Message) -> Message:
    """Write a call's arguments as JSON, for a template that joins them to a string."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _in_parts(message: Message) -> Message:
    """Write the content as a list of parts, as the templates of vision-language models have it."""
    if MEDIA not in message:
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    kinds = {mark: kind for kind, mark in MARKS.items()}
    pieces = list(filter(None, re.split(f"([{''.join(kinds)}])", message["content"]))) or [""]
    parts = [{"type": kinds[piece]} if piece in kinds else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


_FORMS: tuple[Form, ...] = (lambda message: message, _as_openai, _in_parts)  # in the order in which they are tried
