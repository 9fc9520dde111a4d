"""Print pip constraints that hold each of users' dependencies at the lowest release that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = [
    each for name, own in project["optional-dependencies"].items() if name not in ("dev", "bench") for each in own
]
for requirement in dict.fromkeys(project["dependencies"] + extras):
    if bound := re.match(r"([\w.-]+)>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
