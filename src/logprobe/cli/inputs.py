"""What the command line gives a verb to read."""

import sys
from pathlib import Path

from logprobe.errors import LogprobeError
from logprobe.text.decoding import decode
from logprobe.text.plain import Split, split_text


def gather(inputs: list[str], typed: list[str], split: Split | None, encoding: str | None) -> list[str]:
    if not inputs and not typed:
        if sys.stdin.isatty():
            raise LogprobeError('There is nothing to read. Give a file, or a text: -t "The keys are here."')
        inputs = ["-"]
    texts = []
    for name in inputs:
        try:
            data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        except OSError as error:
            raise LogprobeError(f"Can't read {name}: {error.strerror}. To score it as a text, use -t.") from error
        texts += split_text(decode(data, "Standard input" if name == "-" else name, encoding), split)
    return texts + typed
