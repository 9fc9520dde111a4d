"""A fixed date for the chat templates that write today's, so that scores don't change overnight."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from logprobe.core.errors import LogprobeError, first_line
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.messages import REASONING_KEYS, Message

if TYPE_CHECKING:
    from logprobe.inputs.tokens.vocabulary import Vocabulary

DATE = datetime(2024, 7, 26)  # the one that Llama 3.1's template falls back on

_FIELDS = {f"%{letter}": DATE.strftime(f"%{letter}") for letter in "aAbBcdDeFfHIjmMpRSTuUwWxXyYzZ"}
_FIELDS |= {f"%-{letter}": _FIELDS[f"%{letter}"].lstrip("0") or "0" for letter in "dHIjmMS"}
# transformers passes no function to a template, so this one is written in the template's own language.
_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{field}', '{value}')" for field, value in _FIELDS.items())
    + " }}{% endmacro %}\n"
)


def with_fixed_date(template: str) -> str:
    return _MACRO + template if "strftime_now" in template else template


Form = Callable[[Message], Message]


def usual(message: Message) -> Message:
    return message


def as_openai(message: Message) -> Message:
    """A call's arguments as JSON, for a template that joins them to a string."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def in_parts(message: Message) -> Message:
    """As the templates of vision-language models have it."""
    return message | {"content": [{"type": "text", "text": message["content"]}]}


FORMS = (usual, as_openai, in_parts)


_STAND_IN = "\ue000{}\ue001"  # private-use characters, which no template writes
_THINK, _THOUGHT = "<think>", "</think>"
_NO_TURN_MARKER = re.compile(r"</?s>|</?think>|<[be]os>|<\|(?:endoftext|startoftext|begin_of_text|end_of_text)\|>")


@dataclass(frozen=True)
class Turn:
    message: int  # its place in the conversation
    string: str  # the prompt, the turn, and its end marker if it has one
    start: int
    end: int


class RefusedConversation(LogprobeError):
    """The fault lies with one conversation, and others may be scored."""


class _Refused(Exception):
    """The template can't take the messages in this form. The message says why."""


class ChatTemplate:
    def __init__(self, vocabulary: "Vocabulary", name: str) -> None:
        tokenizer = vocabulary.tokenizer
        if not tokenizer.chat_template or not vocabulary.takes_templates:
            raise LogprobeError(
                f"The tokenizer of {name} has no chat template. Use a chat model, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or the tokenizer of one; or give a context and a text as strings."
            )
        self._tokenizer = tokenizer
        self._options: dict[str, Any] = {}  # of the conversation at hand
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        markers = sorted({*added, *vocabulary.marker_names}, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self.left_out: Counter[str] = Counter()  # what it has passed over, and in how many conversations

    def turns(self, conversation: Conversation, number: int) -> list[Turn]:
        return self._in_some_form(self._turns, conversation, number) if conversation.turns else []

    def prompt(self, conversation: Conversation, number: int) -> str:
        """Up to where the model would go on: in the assistant's last message, or else in a new one.

        Before a new one it ends with a space if the template puts one before a reply.
        """
        return self._in_some_form(self._prompt, conversation, number) if conversation.messages else ""

    def turn_markers(self) -> list[str]:
        """Return what it writes around the turns of a dialogue, less the tokens that may frame any document."""
        question = _STAND_IN.format(0)
        for form in FORMS:
            with suppress(_Refused):
                head, tail = self._around([{"role": "user", "content": question}], None, form)
                markers = [found for found in self._marker.findall(head + tail) if not _NO_TURN_MARKER.fullmatch(found)]
                between = head.rpartition(question)[2].strip()  # Llama 2's [/INST] is no token
                return list(dict.fromkeys(markers or [between] * any(map(str.isalpha, between))))
        return []

    def _in_some_form(
        self, work: Callable[[Conversation, Form], tuple[Any, set[str]]], conversation: Conversation, number: int
    ) -> Any:
        """The form that loses least, and of those the usual one."""
        self._options = conversation.options
        results = []
        reasons = []
        for form in FORMS:
            try:
                results.append(work(conversation, form))
            except _Refused as error:
                reasons.append(str(error))
            if results and not results[-1][1]:
                break
        if not results:
            raise RefusedConversation(f"The chat template refuses conversation {number}: {reasons[0]}. Correct it.")
        result, left_out = min(results, key=lambda each: len(each[1]))
        self.left_out.update(left_out)
        return result

    def _render(self, messages: list[Message], tools: list[Any] | None, form: Form, opens_turn: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(map(form, messages)),
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=opens_turn,
                    chat_template=with_fixed_date(self._tokenizer.get_chat_template(None, tools)),
                    **self._options,
                )
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise _Refused(first_line(error)) from error

    def _around(self, before: list[Message], tools: list[Any] | None, form: Form) -> tuple[str, str]:
        """What the template writes before and after the words of a plain reply to those messages."""
        stand_in = _STAND_IN.format("")
        string = self._render([*before, {"role": "assistant", "content": stand_in}], tools, form)
        head, found, tail = string.rpartition(stand_in)
        if not found or (form is in_parts and head.endswith('"text": "')):
            raise _Refused("it writes no message of an assistant")
        return head, tail

    def _opening(self, before: list[Message], tools: list[Any] | None, form: Form, has_prompt: bool) -> str:
        """What the model is given to write its next turn."""
        if has_prompt and before:
            return self._render(before, tools, form, opens_turn=True)
        head, _ = self._around(before, tools, form)
        given = self._render(before, tools, form) if before else ""
        # Llama 2's and Mistral's end with the question, and the model writes the space that follows.
        return given if given and head.rstrip(" ")[-4:] == given.rstrip(" ")[-4:] else head

    def _has_generation_prompt(self, form: Form) -> bool:
        question = [{"role": "user", "content": "?"}]
        return self._render(question, None, form, opens_turn=True) != self._render(question, None, form)

    def _prompt(self, conversation: Conversation, form: Form) -> tuple[str, set[str]]:
        *before, last = conversation.messages
        left_out = self._check(conversation, len(before), form)
        if last["role"] == "assistant":
            return self._around(before, conversation.tools, form)[0] + last["content"], left_out
        head, _ = self._around(conversation.messages, conversation.tools, form)
        opening = self._opening(conversation.messages, conversation.tools, form, self._has_generation_prompt(form))
        return opening.rstrip(" ") + " " * head.endswith(" "), left_out

    def _turns(self, conversation: Conversation, form: Form) -> tuple[list[Turn], set[str]]:
        messages = conversation.messages
        tools = conversation.tools
        left_out = self._check(conversation, conversation.turns[-1], form)
        has_prompt = self._has_generation_prompt(form)
        _, tail = self._around(messages[: conversation.turns[0]], tools, form)
        turns = []
        for i in conversation.turns:
            opening = self._opening(messages[:i], tools, form, has_prompt)
            whole = self._render(messages[: i + 1], tools, form)
            if not whole.startswith(opening):
                given = opening
                opening, whole = self._rejoined(given, whole, messages[: i + 1], tools, form, has_prompt)
                if has_prompt and opening.rstrip() != given.rstrip():
                    left_out.add("a part of its own generation prompt")
            end, stop = self._end_marker(whole, len(opening), tail)
            if end == stop:
                whole = self._until_next_role(whole, messages[: i + 1], tools, form)
                stop = len(whole) if self._marker.search(whole, end) else stop
            left_out |= _missing_from(whole[len(opening) : end], messages[i], i)
            turns.append(Turn(i, whole[:stop], len(opening), end))
        return turns, left_out

    def _until_next_role(self, whole: str, messages: list[Message], tools: list[Any] | None, form: Form) -> str:
        """Return the dialogue with the marker that opens the next message, by which models such as GLM end a turn."""
        role = "tool" if messages[-1].get("tool_calls") else "user"
        with suppress(_Refused):
            longer = self._render([*messages, {"role": role, "content": "?"}], tools, form)
            found = self._marker.search(longer, len(whole))
            if found and longer.startswith(whole) and not longer[len(whole) : found.start()].strip():
                return longer[: found.end()]
        return whole

    def _rejoined(
        self, opening: str, whole: str, messages: list[Message], tools: list[Any] | None, form: Form, has_prompt: bool
    ) -> tuple[str, str]:
        """The prompt, and the prompt with the turn, where the template doesn't write the one after the other."""
        *before, message = messages
        head, tail = self._around(before, tools, form)
        start = len(os.path.commonprefix([head, whole]))  # noqa: RUF071
        thought, answer = _reasoning_in(message)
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

    def _end_marker(self, whole: str, start: int, tail: str) -> tuple[int, int]:
        """Where it lies. `tail` is what follows a plain reply. A tool call may have another marker."""
        if whole.endswith(tail) and len(whole) - len(tail) >= start:
            after = len(whole) - len(tail)
            found = self._marker.search(whole, after)
            return found.span() if found else (after, after)
        last = list(self._marker.finditer(whole, start))[-1:]
        if last and not whole[last[0].end() :].strip():
            return last[0].span()
        return len(whole), len(whole)

    def _check(self, conversation: Conversation, last: int, form: Form) -> set[str]:
        """Refuse a template that skips a message up to `last`, and say what else of them it passes over."""
        messages = conversation.messages[: last + 1]
        marked = list(messages)
        for i, message in enumerate(messages):
            if message["content"].strip():
                marked[i] = message | {"content": _STAND_IN.format(i)}
        string = self._render(marked, conversation.tools, form)
        written = set(re.findall(_STAND_IN.format(r"(\d+)"), string))
        if "\\ue000" in string:  # as JSON
            written |= set(re.findall(r"\\ue000(\d+)", string))
        left_out = set()
        for i, message in enumerate(messages):
            if message["content"].strip() and str(i) not in written:
                if message.get("tool_calls"):
                    left_out.add("the words beside a tool call")
                elif not self._shows_while_last(marked[: i + 1], conversation.tools, form):
                    raise _Refused(f"it would leave out message {i}, of the role {message['role']!r}")
            if any(call["function"]["name"] not in string for call in message.get("tool_calls", ())):
                left_out.add("tool calls")
        if conversation.tools and string == self._render(marked, None, form):
            left_out.add("the column 'tools'")
        return left_out

    def _shows_while_last(self, marked: list[Message], tools: list[Any] | None, form: Form) -> bool:
        """Tell whether the last message is there when the next question is the latest."""
        question = [{"role": "user", "content": "?"}] * (marked[-1]["role"] == "system")
        return marked[-1]["content"] in self._render(marked + question, tools, form)


def _reasoning_in(message: Message) -> tuple[str, str]:
    """The reasoning, from its own field or from the content, and the rest of the content."""
    before, found, after = message["content"].rpartition(_THOUGHT)
    inside = before.split(_THINK, 1)[-1] if found else ""
    return (message.get(REASONING_KEYS[0]) or inside).strip(), after.lstrip("\n") if found else after


def _missing_from(written: str, message: Message, number: int) -> set[str]:
    if message.get("tool_calls") and not written.strip():
        raise _Refused(f"it writes no tool calls, and message {number} is nothing else")
    thought, _ = _reasoning_in(message)
    return set() if "".join(thought.split()) in "".join(written.split()) else {"reasoning"}
