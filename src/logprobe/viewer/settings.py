"""The viewer's settings, from flags and one TOML file."""

import math
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io.reader import read_text_file
from logprobe.results.display.palette import GRAY, Look

CAUSAL_MODEL, MASKED_MODEL = "openai-community/gpt2", "google-bert/bert-base-cased"

Share = Annotated[float, Field(ge=0.01, le=1, multiple_of=0.01)]
Channel = Annotated[int, Field(ge=0, le=255)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    models: list[str] = Field([CAUSAL_MODEL, MASKED_MODEL], min_length=1)
    tokenizer: str | None = None  # of the first model
    device: str | None = None
    dtype: str | None = None
    mask_probability: Share = 0.15
    mask_probability_range: tuple[Share, Share] = (0.01, 1.0)
    palette: Literal["classic", "colorblind"] = "classic"
    gray: tuple[Channel, Channel, Channel] = GRAY
    baseline_perplexity: float | None = Field(None, ge=1, lt=math.inf)
    max_characters: int = Field(100_000, ge=1)
    max_requests: int = Field(16, ge=1)
    max_models: int = Field(2, ge=1)

    @field_validator("gray", "mask_probability_range", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        """Flags give "200,200,200"; a colour may also be "rgb(200, 200, 200)" or "#c8c8c8"."""
        if not isinstance(value, str):
            return value
        if value.startswith("#"):
            return tuple(bytes.fromhex(value[1:]))
        return value.strip("rgb() ").split(",")

    @model_validator(mode="after")
    def _default_is_in_range(self) -> Self:
        low, high = self.mask_probability_range
        if not low <= self.mask_probability <= high:
            raise ValueError(f"mask_probability {self.mask_probability} is outside its range, {low} to {high}")
        return self

    @property
    def look(self) -> Look:
        return Look(self.palette, self.gray, self.baseline_perplexity)


def read_settings(file: Path | None, flags: dict[str, Any]) -> Settings:
    """A flag that was given wins over the file."""
    try:
        stored = {} if file is None else tomllib.loads(read_text_file(file))
    except (LogprobeError, tomllib.TOMLDecodeError) as error:
        raise LogprobeError(f"Can't read the settings in {file}: {first_line(error)}. Correct the file.") from error
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**stored | given)
    except ValidationError as error:
        if file is None or given.keys() & set(error.errors()[0]["loc"][:1]):
            raise LogprobeError(f"{explain(error)}.") from error
        # Quoted, the command line leaves the keys as the file spells them.
        mistake = re.sub(r"^[^\s:]+(?=:)|\b[a-z]+_[a-z_]+\b", r"'\g<0>'", explain(error))
        keys = ", ".join(map(repr, Settings.model_fields))
        raise LogprobeError(f"In {file}, {mistake}. The file's keys are {keys}.") from error


def explain(error: ValidationError) -> str:
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")])
