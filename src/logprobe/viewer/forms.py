"""What a client asks to have scored or continued."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt


class TextRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    text: str
    model: str | None = Field(None, min_length=1, max_length=1000)
    temperature: float = 1.0
    bias_scale: float = Field(1.0, ge=-10, le=10)
    seed: int = 0


class GenerateRequest(TextRequest):
    max_new_tokens: int = Field(30, ge=1, le=200)  # they are written in one step, which other clients wait for


class ScoreRequest(TextRequest):
    context: str = ""  # an encoder-decoder's source
    versus: str | None = Field(None, min_length=1, max_length=1000)
    # The rest is for masked models. A causal one ignores it, so that a client needn't know a model's kind.
    mask_probability: float | None = Field(None, gt=0, le=1)
    up_to: float = Field(0, ge=0, le=1)
    tokens: list[NonNegativeInt] = []
    select: str = "random"
