"""Load the processor that turns images and recordings into a model's input."""

from typing import Any

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.files import find_folder
from logprobe.engine.torch.kind import source_medium
from logprobe.engine.torch.pretrained import guarded_loading


def load_processor(config: Any, name: str | None, revision: str | None, trust_remote_code: bool) -> Any:
    """Return a model's processor. An encoder-decoder needs only the part that reads its medium."""
    fix = "Save it beside the model, or load the model with tokenizer=processor."
    if name is None:
        raise LogprobeError(f"This model doesn't say where its processor is. {fix}", kind="no processor")
    options = {"revision": find_folder(name, revision)[1], "trust_remote_code": trust_remote_code}
    with guarded_loading(name, revision):
        try:
            return _processor_class(config).from_pretrained(name, **options)
        except (ImportError, OSError, TypeError, ValueError) as error:
            if "torchvision" in str(error).lower():
                wording = "The processor of {model} needs torchvision. Run: pip install torchvision"
                raise LogprobeError(wording, kind="no processor", model=name) from error
            wording = "The processor of {model} can't be loaded ({why}). " + fix
            raise LogprobeError(wording, kind="no processor", model=name, why=first_line(error)) from error


def _processor_class(config: Any) -> Any:
    if medium := source_medium(config):
        return transformers.AutoImageProcessor if medium == "image" else transformers.AutoFeatureExtractor
    own = PROCESSOR_MAPPING.get(type(config), None)
    if own is None or "video_processor" not in own.get_attributes():
        return transformers.AutoProcessor
    return without_video(own)


def without_video(processor_class: Any) -> Any:
    """Return a processor's class without its part for video, which alone needs torchvision."""
    parts = [name for name in processor_class.get_attributes() if name != "video_processor"]

    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(lambda cls: parts)})
