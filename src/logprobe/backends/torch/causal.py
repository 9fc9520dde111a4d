"""Plan causal scoring as compactly as a model's paths allow."""

from logprobe.backends.torch.shortcuts import Shortcuts
from logprobe.plans.plan import Plan
from logprobe.plans.trees import pack_trees
from logprobe.plans.windows import plan_windows
from logprobe.ragged import Bools, Ints


def plan_causal(
    ids: Ints, bounds: Ints, wanted: Bools, paths: Shortcuts, *, window: int, stride: int, start_id: int | None
) -> Plan:
    padded = paths.batching == "padded"  # then nothing after a position affects it, not even the row's length
    plan = plan_windows(ids, bounds, wanted, window=window, stride=stride, start_id=start_id, whole=not padded)
    return pack_trees(plan, paths.packing) if padded else plan
