"""Run folders, and manifests of every version."""

import errno
import json
from pathlib import Path

import pytest

import logprobe as lp
from logprobe.io.migrations import CORPUS, LENGTH, SCORES, TRAINING
from logprobe.io.runs import RunFolder, write_manifest

FIXTURES = Path(__file__).parent.parent / "fixtures"
LEFTOVER = ".part-000001.parquet.0123abcd.tmp"


@pytest.fixture(params=["", "side"])
def run(request, tmp_path):
    folder = tmp_path / "new" / "run"
    return RunFolder(folder, "a run", folder / request.param / "manifest.json", folder / request.param / "lock")


def test_a_run_without_a_manifest_leaves_nothing(run, tmp_path):
    with run.claim(), run.scratch() as scratch:
        (scratch / "half").touch()
    assert not any(tmp_path.iterdir())


def test_a_refused_run_leaves_no_lock(run):
    run.manifest.parent.mkdir(parents=True)
    write_manifest(run.manifest, LENGTH, {})
    with pytest.raises(lp.LogprobeError), run.claim():
        raise lp.LogprobeError("It is another run.")
    assert list(run.manifest.parent.iterdir()) == [run.manifest]


def test_a_second_run_is_refused(run):
    with run.claim(), pytest.raises(lp.LogprobeError) as caught, run.claim():
        pass
    assert caught.value.kind == "folder locked"


def test_only_what_we_wrote_is_cleared(run):
    run.path.mkdir(parents=True)
    for name in (LEFTOVER, ".mine.tmp"):
        (run.path / name).touch()
    with pytest.raises(lp.LogprobeError) as caught, run.claim():
        pass
    assert (caught.value.kind, len(list(run.path.iterdir()))) == ("folder in use", 2)
    run.manifest.parent.mkdir(exist_ok=True)
    write_manifest(run.manifest, LENGTH, {})
    with run.claim():
        assert [path.name for path in run.path.glob(".*.tmp")] == [".mine.tmp"]


def test_a_full_disk_says_that_the_run_resumes(run):
    with pytest.raises(lp.LogprobeError, match=r"No space.*run the same command again"), run.claim(), run.scratch():
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_manifest_is_read_as_written_and_a_newer_one_is_refused(tmp_path):
    path = tmp_path / "manifest.json"
    body = {"settings": {"context": "a\nb"}, "inputs": [{"pieces": [[0, 1]]}, {}], "none": []}
    write_manifest(path, CORPUS, body | {"version": 1})
    assert CORPUS.read(path) == {"format": "logprobe.corpus", "version": CORPUS.version} | body
    path.write_text(json.dumps({"format": CORPUS.name, "version": CORPUS.version + 1}))
    with pytest.raises(lp.LogprobeError) as caught:
        CORPUS.read(path)
    assert caught.value.kind == "newer format"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_old_manifests_have_the_newest_shape(version):
    corpus = CORPUS.read(FIXTURES / f"corpus-v{version}/out/__logprobe/manifest.json")
    assert (corpus["version"], corpus["reading"]["as_typed"]) == (version, version < 3)
    assert all({"field", "contexts"} <= each.keys() and "column" not in each["layout"] for each in corpus["inputs"])
    training = TRAINING.read(FIXTURES / f"training-v{version}/training.json")
    assert {"answers", "batch_size"} <= training["plan"].keys()
    assert training["validation_sha256"] is None
    assert SCORES.read(FIXTURES / f"scores-v{min(version, 2)}/scores.json")["kind"] == "Scores"
