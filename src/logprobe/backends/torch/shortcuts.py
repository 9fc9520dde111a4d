"""The shortcuts that a run takes. The defaults take none: each row runs alone through the model's own forward pass."""

from dataclasses import dataclass, field, replace
from typing import Literal

from logprobe.plans.trees import Packing


@dataclass(frozen=True)
class Shortcuts:
    # "equal" batches rows of one length. "padded" also pads on the right, and leaves out a sequence's last token.
    batching: Literal["none", "equal", "padded"] = "none"
    # "own" runs the model's head only where it is read. "chunked" also never holds a whole row of logits.
    head: Literal["full", "own", "chunked"] = "full"
    tiling: int | None = None  # if set, plain scores come from the chunked head's Triton kernel, in this tiling
    fused: bool = False  # slow activations and norms are swapped for equal ones
    narrowed: tuple[str, ...] = ()  # late layers that are computed only where a score is read
    packing: Packing = field(default_factory=Packing)
    max_keys: int = 0  # if set, a large tree runs in stages, with its trunk cached and at most this many keys in all

    def describe(self) -> str:
        parts = [
            {"none": "one row at a time", "equal": "equal-length batches", "padded": "padded batches"}[self.batching],
            "prefix trees" if self.packing.max_path else "",
            "cached trunks" if self.max_keys else "",
            "narrowed last layer" if self.narrowed else "",
            "fused layers" if self.fused else "",
            {"full": "full logits", "own": "model's own head", "chunked": "chunked head"}[self.head],
            "" if self.tiling is None else "Triton kernel",
        ]
        return ", ".join(filter(None, parts))


def in_step(each: list[Shortcuts]) -> list[Shortcuts]:
    """Shortcuts under which several models can run one plan. Each keeps the shortcuts that lie inside it."""
    batching = min((paths.batching for paths in each), key=("none", "equal", "padded").index)
    packing = Packing(min(paths.packing.max_path for paths in each), min(paths.packing.max_nodes for paths in each))
    max_keys = min(paths.max_keys for paths in each)
    return [replace(paths, batching=batching, packing=packing, max_keys=max_keys) for paths in each]
