"""Plan causal scoring as compactly as a back end allows."""

from logprobe.core.arrays import Bools, Ints
from logprobe.engine.plans.plan import Plan
from logprobe.engine.plans.trees import Packing, pack_trees
from logprobe.engine.plans.windows import plan_windows


def plan_causal(
    ids: Ints,
    bounds: Ints,
    wanted: Bools,
    packing: Packing | None,
    *,
    window: int,
    stride: int,
    start: tuple[int, ...],
    from_end: bool = False,
    own: Bools | None = None,
) -> Plan:
    """Without a packing, each row is a whole window: even a row's length may then affect its predictions."""
    whole = packing is None
    plan = plan_windows(
        ids, bounds, wanted, window=window, stride=stride, start=start, whole=whole, from_end=from_end, own=own
    )
    return plan if packing is None else pack_trees(plan, packing)
