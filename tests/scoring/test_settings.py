"""The typed settings read whatever was stored, and give it back unchanged."""

import json
from pathlib import Path

import numpy as np
import pytest

from logprobe import LogprobeError
from logprobe.results.settings import ScoringOptions, Settings
from logprobe.scoring.options import AdditionOptions

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = [*FIXTURES.glob("scores-*/scores.json"), *FIXTURES.glob("corpus-*/out/*/manifest.json")]


@pytest.mark.parametrize(
    "path", [*STORED, FIXTURES / "length-v1.json"], ids=lambda path: str(path.relative_to(FIXTURES))
)
def test_stored_settings_come_back_as_they_were(path):
    stored = json.loads(path.read_text())["settings"]
    settings = Settings.of(stored)
    assert settings.as_dict() == stored
    assert (settings.options.window, settings.align) == (stored["window"], "start")
    assert settings.replace(eos=True, later=1).as_dict() == stored | {"eos": True, "later": 1}


def test_options_take_numpy_values_and_name_what_they_refuse():
    options = ScoringOptions(window=np.int64(8), eos=np.True_, temperature=np.float32(2), word_boundary=np.True_)
    assert json.dumps(options.changed()) == '{"window": 8, "eos": true, "temperature": 2.0, "word_boundary": true}'
    assert AdditionOptions(measures=["min-k,zlib", "zlib", len]).measures == ("min_k", "zlib", len)
    assert AdditionOptions(measures=np.array(["zlib", "uid"])).measures == ("zlib", "uid")
    for name, value in {"temperature": 0, "word_boundary": "no", "select": "best", "mask_probability": 2}.items():
        with pytest.raises(LogprobeError) as raised:
            ScoringOptions(**{name: value})
        assert (raised.value.kind, raised.value.option) == ("bad value", name)
