"""The shortcuts that a run takes. The defaults take none: each row runs alone through the model's own forward pass."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from logprobe.engine.plans.trees import Packing

Batching = Literal["padded", "equal", "none"]  # the fastest first


@dataclass(frozen=True)
class Shortcuts:
    # "equal" batches rows of one length. "padded" also pads on the right, and leaves out a sequence's last token.
    batching: Batching = "none"
    # "own" runs the model's head only where it is read. "chunked" also never holds a whole row of logits.
    head: Literal["full", "own", "chunked"] = "full"
    tiling: int | None = None  # if set, plain scores come from the chunked head's Triton kernel, in this tiling
    fused: bool = False  # slow activations and norms are swapped for equal ones
    onednn: bool = False  # linear layers and the head multiply through oneDNN, in all but the shortest runs
    narrowed: tuple[str, ...] = ()  # late layers that are computed only where a score is read
    packing: Packing = field(default_factory=Packing)
    max_keys: int = 0  # if set, a large tree runs in stages, with its trunk cached and at most this many keys in all

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Shortcuts":
        return replace(cls(**stored), narrowed=tuple(stored["narrowed"]), packing=Packing(**stored["packing"]))

    @property
    def packing_if_padded(self) -> Packing | None:
        return self.packing if self.batching == "padded" else None

    def describe(self) -> str:
        batching = {"none": "one row at a time", "equal": "equal-length batches", "padded": "padded batches"}
        heads = {"full": "full logits", "own": "model's own head", "chunked": "chunked head"}
        taken = {
            batching[self.batching]: True,
            "prefix trees": self.packing.max_path,
            "cached trunks": self.max_keys,
            "narrowed last layer": self.narrowed,
            "fused layers": self.fused,
            heads[self.head]: True,
            "oneDNN products": self.onednn,
            "Triton kernel": self.tiling is not None,
        }
        return ", ".join(name for name, is_taken in taken.items() if is_taken)


def in_step(each: list[Shortcuts]) -> list[Shortcuts]:
    """Shortcuts under which several models can run one plan: they batch alike, and each keeps its others."""
    batching = max((shortcuts.batching for shortcuts in each), key=get_args(Batching).index)
    max_keys = min(shortcuts.max_keys for shortcuts in each)
    return [replace(shortcuts, batching=batching, max_keys=max_keys) for shortcuts in each]
