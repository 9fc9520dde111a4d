"""What a client asks to have scored."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt


class Wish(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    text: str
    model: str | None = Field(None, min_length=1, max_length=1000)
    temperature: float = 1.0
    # The rest is for masked models. A causal one ignores it, so that a client needn't know a model's kind.
    mask_probability: float | None = Field(None, gt=0, le=1)
    up_to: float = Field(0, ge=0, le=1)
    tokens: list[NonNegativeInt] = []
    select: str = "random"
    seed: int = 0
