"""The files that a path, a glob, a folder or a URL names."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from logprobe.core.errors import LogprobeError, warn
from logprobe.io.columns import listed
from logprobe.io.names import (
    RECORD_SUFFIXES,
    SIDE_FOLDER,
    TABLE_SUFFIXES,
    is_local,
    is_on_web,
    natural_order,
    suffix_of,
    without_query,
    without_secrets,
)
from logprobe.io.sources import explain_read_errors, find_file_system

_ABOUT_THE_FOLDER = re.compile(
    r"(?i)_[^.]*|(read.?me|licen[cs]e|copying|notice|change(s|log)|citation|contributing|authors|requirements|makefile"
    r"|(md5|sha\d+|check)sums?)\D*"
)
_PROSE_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".html", ".htm")
_OF_A_DATA_SET = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-\w+\.arrow")
# In these folders Spark, Hadoop, Delta Lake and macOS keep unfinished copies of the data, or records about it.
_WORKING_FOLDERS = {"_temporary", "_spark_metadata", "_delta_log", "__MACOSX"}


def find_files(
    pattern: str, wants_table: bool, is_input: Callable[[str], bool] | None = None, may_be_plain: bool = False
) -> list[str]:
    """In natural order. `is_input` rules out some of what a folder or a glob holds, such as a run's own files."""
    pattern = pattern.removeprefix("file://")
    with explain_read_errors(pattern):
        paths, is_folder = _local(os.path.expanduser(pattern)) if is_local(pattern) else _remote(pattern)
    unnamed = _WORKING_FOLDERS - set(_parts_of(pattern))
    paths = [path for path in paths if unnamed.isdisjoint(_parts_of(path))]
    if is_folder or len(paths) > 1 or is_input is not None:
        paths = list(filter(is_input or is_data, paths))
    named = Path(os.path.expanduser(pattern))
    if is_folder or paths != [str(named)]:  # a shard that is named is wanted alone
        for folder in {named, *(Path(path).parent for path in paths if is_local(path))}:
            _check_finished(folder)
    if is_folder:
        paths = _readable(without_secrets(pattern), paths, wants_table, may_be_plain)
    if broken := [path for path in paths if os.path.islink(path) and not os.path.exists(path)]:
        raise LogprobeError(f"{broken[0]} is a link that leads nowhere. Mend or remove it.")
    if paths:
        return sorted(paths, key=natural_order)
    pattern = without_secrets(pattern)
    if is_folder:
        raise LogprobeError(
            f"The folder {pattern} has no text or table files. Name the files, or use a pattern such as '*.tok'."
        )
    raise LogprobeError(f"There is no file {pattern[:200]!r}. Check the path, or to score it as a text, use -t.")


def is_data(path: str) -> bool:
    """Whether a file that lies among inputs is one, and not what we or `datasets` keep beside the data."""
    *folders, file = _parts_of(path)
    if SIDE_FOLDER in folders:
        return False
    marks = (Path(path).with_name(name) for name in ("dataset_info.json", "dataset_dict.json"))
    return not (_OF_A_DATA_SET.fullmatch(file) and any(map(os.path.exists, marks)))


def is_about_folder(path: str) -> bool:
    """Whether a file's name shows that it is a README, a licence or the like."""
    return _ABOUT_THE_FOLDER.fullmatch(Path(path).name) is not None


def _parts_of(path: str) -> list[str]:
    return path.replace(os.sep, "/").split("/")


def _check_finished(folder: Path) -> None:
    """Refuse a folder of `logprobe corpus` that lacks some of its shards. Any other folder passes."""
    try:
        manifest = json.loads((folder / SIDE_FOLDER / "manifest.json").read_bytes())
        numbers = {shard for each in manifest["inputs"] for shard, *_ in each["pieces"]}
    except (OSError, ValueError, KeyError, TypeError):
        return
    n_done = sum((folder / f"part-{number:06d}.parquet").exists() for number in numbers)
    if n_done < len(numbers):
        raise LogprobeError(
            f"{folder} has {n_done:,} of its {len(numbers):,} shards. Run `logprobe corpus` again to finish it."
        )


def _readable(folder: str, paths: list[str], wants_table: bool, may_be_plain: bool) -> list[str]:
    """Return a folder's tables or its texts. Refuse it if the files that would be left out may be the ones meant."""
    texts = [path for path in paths if suffix_of(path) == ".txt"]
    tables = [path for path in paths if suffix_of(path) in {*TABLE_SUFFIXES, *RECORD_SUFFIXES} - {".xls"}]
    chosen = tables if wants_table and tables else texts + tables
    others = [path for path in paths if suffix_of(path) in (*_PROSE_SUFFIXES, ".xls")]
    left_out = sorted({path for path in others if not is_about_folder(path)} - set(chosen))
    if not chosen or not left_out:
        return chosen
    taken, names = (listed(list(map(without_secrets, each))) for each in (chosen, left_out))
    if len(left_out) > len(chosen) or (may_be_plain and set(left_out) & set(texts)):
        patterns = [f"{folder.rstrip('/')}/**/*{_ending(each[0])}" for each in (chosen, left_out)]
        raise LogprobeError(
            f"The folder {folder} holds two kinds of files: {taken}, and {names}. Say which to read, with a pattern "
            f"such as {patterns[0]!r} or {patterns[1]!r}."
        )
    warn(f"These files of the folder are left out: {names}. To read them, name them or give a pattern.")
    return chosen


def _ending(path: str) -> str:
    """Return the format's suffix, with that of any compression."""
    suffixes = Path(without_query(path)).suffixes
    is_packed = bool(suffixes) and suffixes[-1].lower() != suffix_of(path)
    return "".join(suffixes[-1 - is_packed :])


def _local(pattern: str) -> tuple[list[str], bool]:
    path = str(Path(pattern))
    is_folder = os.path.isdir(path)
    if pattern == "-" or (os.path.exists(path) and not is_folder):
        return [path], False
    found = _files_under(path) if is_folder else glob.glob(path, recursive=True)
    files = [file for file in found if os.path.isfile(file) or not os.path.exists(file)]  # or links to nowhere
    return [file for file in files if not Path(file).name.startswith("~$")], is_folder  # Excel's locks


def _files_under(top: str) -> Iterator[str]:
    """Those that aren't hidden. Linked folders are entered last, and no folder twice, so links can't repeat a file."""
    entered: set[str] = set()
    folders = [top]
    links: list[str] = []
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        if (real := os.path.realpath(folder)) in entered:
            continue
        entered.add(real)
        for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):
            path = os.path.join(folder, name)
            if not os.path.isdir(path):
                yield path
            elif os.path.islink(path):
                links.append(path)
            else:
                folders.append(path)


def _remote(pattern: str) -> tuple[list[str], bool]:
    if is_on_web(pattern) and "*" not in without_query(pattern) and not pattern.endswith("/"):
        return [pattern], False
    system, path = find_file_system(pattern)
    if system.isfile(path):
        return [pattern], False
    is_folder = system.isdir(path)
    if is_folder:
        found = [each for each in system.find(path) if "/." not in each.removeprefix(path)]
    else:  # as in a shell, * doesn't match a hidden file
        hidden = Path(path).name.startswith(".")
        found = [each for each in system.glob(path) if Path(each).name.startswith(".") == hidden]
        found = list(filter(system.isfile, found))

    # A file system drops the protocol from its paths, and some drop the host too.
    bare, chained, behind = pattern.partition("::")
    prefix = bare.rstrip("/").removesuffix(path.strip("/"))
    if prefix == bare.rstrip("/"):
        return list(map(system.unstrip_protocol, found)), is_folder
    return [prefix + each.lstrip("/") + chained + behind for each in found], is_folder
