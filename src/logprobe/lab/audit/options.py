"""The options of `audit`, and those with which its command makes a random example."""

from logprobe.core.options import Options, option


class AuditOptions(Options):
    time_dim: int = option(1, "The axis of positions.", "Example")
    batch_dim: int | None = option(0, "The axis of rows. With --time-dim 0 it is 1 by default.", "Example")
    separator: int | None = option(
        None, "The id of a token that ends a document: check that documents stay apart.", "Example", ge=0
    )
    training: bool = option(True, "Also try training mode, as by default.", "Audit", "--training/--no-training")
    seed: int = option(0, "Fixes the inputs and every random draw.", "Audit", ge=0, le=2**32 - 1)

    @property
    def has_usual_axes(self) -> bool:
        return (self.time_dim, self.batch_dim) == (1, 0)


class ExampleOptions(Options):
    length: int | None = option(
        None, "Positions to try one by one in a language model. By default 32.", "Example", ge=2
    )
    padding: bool = option(False, "Also try a language model with left padding.", "Example")
    packed: bool = option(False, "Pack a language model's rows with documents whose position ids restart.", "Example")
    shape: str | None = option(None, "Try random floats of this shape, such as 4,16,8.", "Example")
    vocabulary: int | None = option(None, "With --shape: try ids below this number instead.", "Example", ge=2)
