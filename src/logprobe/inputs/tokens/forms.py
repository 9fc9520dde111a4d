"""The forms in which chat templates want a message. They are tried in this order."""

import json
from collections.abc import Callable

from logprobe.inputs.messages import Message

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
