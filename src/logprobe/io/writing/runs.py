"""Which files belong to a stored run, which would no longer open if an output replaced one."""

import json
from pathlib import Path

from logprobe.io.names import SIDE_FOLDER

SCORES_FORMAT, SCORES_MANIFEST = "logprobe.scores", "scores.json"


def saved_files(folder: Path) -> set[str]:
    """Return the names of the files that `Scores.save` wrote into a folder."""
    try:
        manifest = json.loads((folder / SCORES_MANIFEST).read_bytes())
        if manifest["format"] == SCORES_FORMAT:
            return {SCORES_MANIFEST, *(f"{name}.parquet" for name in manifest.get("tables", ()))}
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return set()


def is_part_of_run(path: Path) -> bool:
    is_shard = path.match("part-*.parquet") and (path.parent / SIDE_FOLDER).is_dir()
    return is_shard or path.name in saved_files(path.parent)
