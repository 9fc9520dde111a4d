"""The options of `logprobe.load`. They also stand for a model that is yet to be loaded."""

from typing import Any, Self

from logprobe.core.errors import LogprobeError
from logprobe.core.options import Options, option

DEFAULT_MODEL = "openai-community/gpt2"


class LoadOptions(Options):
    """Which model to load, and how. `logprobe.load` describes each option."""

    model: str = option(
        DEFAULT_MODEL, "A hub name, a folder, a GGUF or n-gram file, or a server's address.", "Model", "--model", "-m"
    )
    revision: str | None = option(None, "A branch, tag or commit on the hub.", "Model")
    device: Any = option(
        None, "cpu, cuda, cuda:1, mps, or auto for all GPUs. By default the best one.", "Model", flag_type=str | None
    )
    dtype: Any = option(
        None,
        "Of the arithmetic: float32 (the default), bfloat16, float16, float64 or auto.",
        "Model",
        flag_type=str | None,
    )
    trust_remote_code: bool = option(False, "Let the model run its repository's code.", "Model")
    tokenizer: Any = option(None, "A hub name or a folder. By default the model's own.", "Model", flag_type=str | None)
    context_length: int | None = option(
        None, "Most tokens that it takes. By default as its config says.", "Model", ge=2
    )
    name: str | None = option(None, "What to call the model in results.", "Model", has_flag=False)

    def for_reference(self, model: str) -> Self:
        """Return the options of a second model, which has its own revision, tokenizer, context length and name."""
        return self.replace(model=model, revision=None, tokenizer=None, context_length=None, name=None)

    def refuse(self, what: str, *names: str) -> None:
        """Raise an error if one of these options is set. `what` is the kind of model that has no use for them."""
        for name in names:
            if getattr(self, name) is not None:
                raise LogprobeError(f"{what} takes no {name}=. Leave it out.", kind="needless option", option=name)
