"""The class that lm-evaluation-harness makes for the model `logprobe`."""

from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from logprobe.analyses.harness.requests import (
    Answer,
    answer_requests,
    answer_tokens,
    longest_row,
    opening_of,
    tokens_of,
)
from logprobe.core.errors import LogprobeError
from logprobe.engine.loading import load
from logprobe.engine.options import DEFAULT_MODEL, LoadOptions
from logprobe.engine.protocol import Model, backend_of

_USUAL_DEVICE = "cuda:0"  # which the harness names unless it is told otherwise, even where there is no GPU


class HarnessModel(LM):  # type: ignore[misc]
    """A model of logprobe for the harness. Its arguments are those of `logprobe.load`, and three of the model `hf`.

    The harness's batch size is ignored, since the engine sizes its own batches.
    """

    def __init__(
        self,
        pretrained: str | Model = DEFAULT_MODEL,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        known = LoadOptions.model_fields.keys() - {"model"}
        if unknown := options.keys() - known:
            wording = "The model logprobe takes no {name}. It takes pretrained, max_length, add_bos_token, {known}."
            raise LogprobeError(wording, kind="bad value", name=min(unknown), known=", ".join(sorted(known)))
        if options.get("device") == _USUAL_DEVICE:
            del options["device"]  # the best there is, which is that one if it exists
        if "revision" in options:
            options["revision"] = str(options["revision"])  # the harness reads digits as a number
        options.setdefault("context_length", max_length)
        self._model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        self._bos = add_bos_token
        self.tokenizer = self._model.tokenizer

    def loglikelihood(self, requests: list[Any]) -> list[Answer]:
        return answer_requests(backend_of(self._model), [each.args for each in requests], None, self._bos)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Return each text's log-probability in the harness's windows, which don't overlap."""
        backend = backend_of(self._model)
        if backend.kind != "causal":
            wording = "A perplexity task needs a causal model, and {model} is {objective}. Leave the task out."
            raise LogprobeError(wording, kind="wrong kind of model", model=backend.name, objective=backend.kind)
        opening = int(opening_of(backend.vocabulary)[0])
        n_predicted = longest_row(backend) - 1
        rows: list[Any] = []
        text = []
        for number, ids in enumerate(tokens_of(backend.vocabulary, [each.args[0] for each in requests], self._bos)):
            for window in get_rolling_token_windows(ids.tolist(), opening, n_predicted, context_len=1):
                rows.append(tuple(map(np.array, make_disjoint_window(window))))
                text.append(number)
        totals = [total for total, _ in answer_tokens(backend, rows, None)]
        return np.bincount(text, totals, len(requests)).tolist()

    def generate_until(self, requests: list[Any]) -> list[str]:
        wording = "{task} asks for generated text, and logprobe only scores. Run that task with the model hf."
        raise LogprobeError(wording, kind="generating task", task=requests[0].task_name)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        backend_of(self._model).vocabulary.chat_template(self._model.name)  # which refuses a model without one
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return backend_of(self._model).vocabulary.digest
