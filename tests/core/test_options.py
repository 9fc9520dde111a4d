from typing import Literal

import numpy as np
import pytest

import logprobe as lp
from logprobe.core.options import Options, option


class Example(Options):
    window: int | None = option(None, "", "", ge=2)
    share: float = option(0.5, "", "", gt=0, le=1)
    align: Literal["start", "end"] = option("start", "", "")
    rank: bool = option(False, "", "")


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("window", 1, "a whole number of 2 or more"),
        ("window", 2.5, "a whole number of 2 or more"),
        ("window", "3", "a whole number of 2 or more"),
        ("share", True, "above 0 and at most 1"),
        ("share", float("nan"), "above 0 and at most 1"),
        ("align", "middle", "start or end"),
        ("rank", "no", "True or False"),
    ],
)
def test_a_bad_value_is_refused_with_what_is_allowed(name, value, allowed):
    with pytest.raises(lp.LogprobeError, match=f"^{name} must be {allowed}, not") as refused:
        Example(**{name: value})
    assert (refused.value.kind, refused.value.option) == ("bad value", name)


def test_numpys_values_become_plain_ones():
    options = Example(window=np.int64(8), share=np.float32(0.25), rank=np.True_)
    assert [(type(value), value) for value in options.changed().values()] == [(int, 8), (float, 0.25), (bool, True)]


def test_a_changed_copy_is_checked_too():
    assert Example(window=4).replace(rank=True).changed() == {"window": 4, "rank": True}
    with pytest.raises(lp.LogprobeError, match="window must be"):
        Example().replace(window=0)
    with pytest.raises(TypeError, match="no option 'widow'"):
        Example(widow=4)
