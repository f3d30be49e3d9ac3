import dataclasses
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
from command import run
from entries import ANY, key, ranking
from reference import having

from cudnn_select import Cache, CudnnSelectWarning
from cudnn_select.candidates.builder import PlanKey
from cudnn_select.errors import ArgumentError
from cudnn_select.tuning.cache import shared_cache
from cudnn_select.tuning.ranking import Effort, Ranking
from cudnn_select.tuning.store import exports, neighbours, plans
from cudnn_select.tuning.store.format1 import problem_from_json, problem_to_json
from cudnn_select.tuning.store.plans import Plans

PLAN = PlanKey("NVIDIA H200", 91900, key().problem, "engine5")


def only_file(folder):
    (path,) = folder.glob("choices/*/*.json")
    return path


def test_another_cache_on_the_folder_reads_the_whole_ranking(tmp_path):
    Cache(tmp_path).put(key(), ranking())
    assert Cache(tmp_path).get(key(), Effort(1.0, 64)) == ranking()
    assert json.loads(only_file(tmp_path).read_text())["format"] == 1


def test_format_1_as_it_was_first_written_still_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("cache_format_1"), tmp_path, dirs_exist_ok=True)
    assert Cache(tmp_path).get(key(), ANY) == ranking("fold2x2/engine62:TILE_SIZE=4,TILEK=1")


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(key())])
def test_every_part_of_the_key_matters(tmp_path, field):
    Cache(tmp_path).put(key(), ranking())
    other = key(2).problem if field == "problem" else "other"
    assert Cache(tmp_path).get(dataclasses.replace(key(), **{field: other}), ANY) is None


def test_a_lesser_search_neither_replaces_nor_passes_for_a_fuller_one(tmp_path):
    full, brief = ranking("engine1", Effort(10.0, exhaustive=True)), ranking("engine2", Effort(0.1))
    early = Cache(tmp_path)
    early.put(key(), brief)
    assert early.get(key(), Effort(1.0)) is None
    Cache(tmp_path).put(key(), full)
    Cache(tmp_path).put(key(), brief)
    assert early.get(key(), Effort(1.0)) == Cache(tmp_path).get(key(), ANY) == full


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "format 2"),
        ("]\n}", "", "Expecting"),
        ('"engine1"', '"rm -rf"', "not the name"),
        ("1e-05", "NaN", r">= 0.0 - at .*time"),
        ('"workspace": 512', '"workspace": "512"', r"got `str` - at .*workspace"),
        ('"n": 1', '"n": 2', "does not match"),
        ('"size": [9, 10]', '"size": [9]', "not a convolution"),
        ("{", "[" * 100_000, "recursion depth"),
    ],
    ids=lambda value: value[:12],
)
def test_a_damaged_or_newer_entry_warns_once_and_is_tuned_again(tmp_path, old, new, cause):
    Cache(tmp_path).put(key(), ranking())
    path, cache = only_file(tmp_path), Cache(tmp_path)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.warns(CudnnSelectWarning, match=cause) as warned:
        assert [cache.get(key(), ANY) for _ in range(3)] == [None] * 3
    assert len(warned) == 1
    cache.put(key(), ranking("engine2"))
    assert Cache(tmp_path).get(key(), ANY) == ranking("engine2")


def test_a_folder_that_cannot_be_written_warns_and_goes_on_in_memory(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache")
    with pytest.warns(CudnnSelectWarning, match="in memory") as warned:
        [cache.put(key(n), ranking()) for n in (1, 2)]
    assert len(warned) == 1
    assert cache.get(key(2), ANY) == ranking()


def test_a_full_disk_keeps_the_earlier_entry_and_leaves_no_litter(tmp_path):
    cache, limits = Cache(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    cache.put(key(), ranking("engine1"))
    with pytest.warns(CudnnSelectWarning, match="in memory"):  # noqa: PT031
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            cache.put(key(), ranking("engine2"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Cache(tmp_path).get(key(), ANY) == ranking("engine1")
    assert len(list(tmp_path.glob("choices/*/*"))) == 1


WRITER = """
import itertools, sys
from entries import key, ranking
from cudnn_select import Cache
cache, me = Cache(sys.argv[1]), int(sys.argv[2])
for n in range(1, 151):
    for number in (n, 1000 * me + n):  # one key that all write, and one of its own
        cache.put(key(number), ranking(f"engine{number}"))
        print(number, flush=True)
"""


def test_eight_writers_lose_no_finished_entry_while_some_are_killed(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = ([sys.executable, "-c", WRITER, tmp_path, str(i)] for i in range(1, 9))
    writers = [
        subprocess.Popen(c, stdout=subprocess.PIPE, env=environment, bufsize=0) for c in commands
    ]
    finished = set()
    for writer in writers[:4]:
        finished.add(int(writer.stdout.readline()))
        time.sleep(random.random() / 200)
        writer.kill()
    for writer in writers:
        finished |= set(map(int, writer.communicate()[0].split()))
    statuses = [writer.returncode for writer in writers]
    assert -signal.SIGKILL in statuses
    assert statuses[4:] == [0] * 4
    with warnings.catch_warnings(action="error"):
        stored = {entry.key.problem.n: entry.ranking for entry in Cache(tmp_path).entries()}
    assert all(stored[n] == ranking(f"engine{n}") for n in finished)


def test_the_variable_moves_the_shared_cache_or_turns_it_off(tmp_path, monkeypatch):
    assert shared_cache().path is None
    monkeypatch.setenv("CUDNN_SELECT_CACHE", str(tmp_path))
    assert shared_cache().path == tmp_path
    monkeypatch.delenv("CUDNN_SELECT_CACHE")
    assert shared_cache().path.name == "cudnn_select"


def test_compiled_plans_load_only_when_private_and_whole(tmp_path):
    Plans(tmp_path).save(PLAN, "machine code")
    assert Plans(tmp_path).load(PLAN) == "machine code"
    (path,) = tmp_path.glob("compiled-*/*")
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    path.parent.chmod(0o777)
    assert Plans(tmp_path).load(PLAN) is None
    path.parent.chmod(0o700)
    path.write_text(path.read_text()[:-1])
    assert Plans(tmp_path).load(PLAN) is None


def test_list_export_import_and_clear(tmp_path):
    here, there, file = Cache(tmp_path / "here"), Cache(tmp_path / "there"), tmp_path / "all.json"
    here.put(key(1), ranking("engine1"))
    here.put(key(2), ranking("engine2"))
    here.plans.save(PLAN, "machine code")
    there.put(key(2), ranking("engine3", Effort(1.0, finished=True)))
    assert "forward of x 2x8x9x10" in run("cache", "list", "--cache", here.path).out
    assert run("cache", "export", file, "--cache", here.path).status == 0
    assert "machine code" not in file.read_text()
    assert "added 1 of 2" in run("cache", "import", file, "--cache", there.path).err
    winners = [Cache(there.path).get(key(n), ANY).trials[0] for n in (1, 2)]
    assert [(trial.name, trial.checked) for trial in winners] == [
        ("engine1", False),
        ("engine3", True),
    ]

    (here.path / "notes.txt").write_text("mine")
    assert "removed 2" in run("cache", "clear", "--cache", here.path).err
    assert [path.name for path in here.path.rglob("*") if path.is_file()] == ["notes.txt"]


def test_an_import_with_one_bad_entry_adds_nothing(tmp_path):
    cache, file = Cache(None), tmp_path / "all.json"
    cache.put(key(1), ranking("engine1"))
    cache.put(key(2), ranking("engine2"))
    file.write_text(cache.export_text().replace("engine2", "motor2"))
    status, _, said = run("cache", "import", file, "--cache", tmp_path / "new")
    assert (status, Cache(tmp_path / "new").entries()) == (2, [])
    assert "all.json, entry 2: 'motor2'" in said


def test_what_only_a_later_release_knows_is_skipped_and_the_rest_is_kept(tmp_path):
    cache, file = Cache(None), tmp_path / "all.json"
    for n in (1, 2):
        later = dataclasses.replace(ranking().trials[0], name="wavelet3/engine1")
        cache.put(key(n), Ranking((later, *ranking().trials), Effort(1.0)))
    data = json.loads(cache.export_text())
    data["entries"][0]["ranking"][0]["colour"] = data["entries"][0]["signed"] = "new"
    data["entries"][1]["key"]["problem"]["octonions"] = True
    file.write_text(json.dumps(data))
    assert Cache(tmp_path).merge(file) == (1, 2)
    names = [trial.name for trial in Cache(tmp_path).get(key(1), ANY).trials]
    assert names == ["wavelet3/engine1", "engine1", "flip/*"]


def test_a_field_that_was_added_changes_no_digest_while_it_is_at_its_default():
    assert key().digest == "1d7e6428dfbbd607da3f5fcfa790c656"
    wide = having(
        key().problem, wide=True, residual=True, activation="relu", wide_bias=True, conjugated=True
    )
    assert problem_from_json(json.loads(json.dumps(problem_to_json(wide)))) == wide


def test_the_nearest_size_lends_and_the_index_keeps_up(tmp_path, monkeypatch):
    for n in (1, 4, 16):
        Cache(tmp_path).put(key(n), ranking(f"engine{n}"))
    reader = Cache(tmp_path)
    assert [reader.lender(key(n), ANY).key.problem.n for n in (3, 9, 99)] == [4, 16, 16]
    assert reader.lender(key(10**6), ANY) is None
    assert reader.lender(dataclasses.replace(key(3), gpu="other"), ANY) is None
    Cache(tmp_path).put(key(8), ranking("engine8"))
    Cache(tmp_path).put(key(10), dataclasses.replace(ranking("engine10"), brief=True))
    assert reader.lender(key(9), ANY).key.problem.n == 8

    with monkeypatch.context() as patched:
        patched.setattr(neighbours, "_line", None)  # no key is read again
        assert Cache(tmp_path).lender(key(9), ANY).key.problem.n == 8
    (tmp_path / "layers.index").write_bytes(b"\xff torn\n" + key(8).digest.encode())
    assert Cache(tmp_path).lender(key(9), ANY).key.problem.n == 8


def test_the_folder_of_compiled_plans_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 8)
    keys = [PLAN._replace(engine=f"engine{index}") for index in range(30)]
    for each in keys:
        Plans(tmp_path).save(each, "a plan")
        newest = max(Plans(tmp_path).folder.iterdir(), key=os.path.getmtime)
        os.utime(newest, (0, keys.index(each)))  # a clock's tick may hold several saves
    found = [bool(Plans(tmp_path).load(each)) for each in keys]
    assert found == sorted(found)
    assert 6 <= sum(found) <= 8


def test_an_import_refuses_a_subject_that_is_no_digest_and_adds_nothing(tmp_path):
    (cache := Cache(None)).put(key(), ranking())
    data = json.loads(cache.export_text()) | {"log": [["../x", 1]]}
    (file := tmp_path / "all.json").write_text(json.dumps(data))
    with pytest.raises(ArgumentError, match=r"\$.log\[0\]"):
        Cache(tmp_path / "cache").merge(file)
    assert not (tmp_path / "cache").exists()


def test_an_import_stops_at_its_limit_and_says_when_memory_is_short(tmp_path, monkeypatch):
    def starve(*_):
        raise MemoryError

    monkeypatch.setattr(exports, "_LARGEST", 2**21)
    with pytest.raises(ArgumentError, match="larger than 2 MiB"):
        Cache(None).merge("/dev/zero")
    monkeypatch.setattr(exports, "read_at_most", starve)
    with pytest.raises(ArgumentError, match="too little memory"):
        Cache(None).merge("/dev/zero")


def test_the_index_has_one_line_for_a_search_however_many_processes_are_live(tmp_path):
    caches = [Cache(tmp_path) for _ in range(3)]
    for n, writer in enumerate(caches, 1):
        writer.put(key(n), ranking())
        assert all(each.lender(key(9), ANY) for each in caches)
    assert len((tmp_path / "layers.index").read_text().splitlines()) == 3


def test_a_read_only_cache_without_an_index_is_read_only_so_long(tmp_path, monkeypatch):
    for n in range(1, 6):
        Cache(tmp_path).put(key(n), ranking())
    (tmp_path / "layers.index").unlink()
    read, line = [], neighbours._line
    monkeypatch.setattr(neighbours, "_line", lambda folder: read.append(folder) or line(folder))
    monkeypatch.setattr(neighbours, "_PATIENCE", 0)
    monkeypatch.setattr(neighbours.os, "access", lambda *_: False)
    with pytest.warns(CudnnSelectWarning, match="read-only"):
        assert Cache(tmp_path).lender(key(9), ANY)
    assert len(read) == 1
    assert Cache(tmp_path).get(key(5), ANY)
