"""Saving and loading plans, on small engines. It needs no GPU."""

import json
import os
import shutil
import warnings
from pathlib import Path

import filelock
import pytest
from toy_engines import Toy, install, isolated, simple_gemm

import ep
from ep.gemm import load_plans, plans, save_plans, statistics, tuning
from ep.gemm.engine import Traits
from ep.gemm.planning import machine, plan_file, records, store

# Written in format version 1. Never change it: every release must go on opening it.
VERSION_1 = Path(__file__).with_name("plans_version_1.json")


@pytest.fixture(autouse=True)
def toy():
    with isolated():
        yield install(Toy("toy", {1: 2.0, 2: 1.0, 3: 3.0}))


@pytest.fixture
def path(tmp_path):
    """Holds one plan, for 1,034 rows, that this process has forgotten."""
    path = tmp_path / "plans.json"
    tune(1034)
    assert save_plans(path) == 1
    ep.gemm.clear()
    return path


def choice(rows, **options):
    plan = plans.choose(simple_gemm([rows], **options))
    return plan.name, plan.traits.stages


def tune(rows):
    with tuning():
        return choice(rows)


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def saved_rows(path):
    machines = json.loads(path.read_text())["machines"]
    return sorted(plan["product"]["rows"] for part in machines for plan in part["plans"])


def test_a_saved_plan_serves_its_bucket(path):
    assert choice(1034) == ("cpu", None)
    assert load_plans(str(path)) == 1
    assert choice(1034) == choice(1419) == tune(1100) == ("toy", 2)
    assert choice(1536) == choice(1034, inputs=16) == ("cpu", None)
    assert (statistics().loaded, statistics().tuned, statistics().timings) == (1, 0, 0)


def test_version_1_still_opens(monkeypatch, tmp_path):
    cpu, gpu = (part["machine"] for part in json.loads(VERSION_1.read_text())["machines"])
    monkeypatch.setattr(machine, "identity", lambda device: cpu if device.type == "cpu" else gpu)
    monkeypatch.setattr(machine, "local_identities", lambda like: [cpu, gpu])
    assert load_plans(VERSION_1) == 3
    assert choice(1419) == ("toy", 3)

    triton = install(Toy("triton"))
    triton.plan = lambda problem, requested: requested
    problem = simple_gemm([30, 34], on_gpu=True, on_host=False)
    assert plans.choose(problem).traits == Traits((32, 128, 64), 4, 3, "persistent", True, 1)
    [record] = store.algorithms(problem.out.device)
    fields, algorithm = records.read_algorithm(record)
    assert (fields[-1], fields[4], len(algorithm)) == (1536, 2048, 64)  # rows, inputs and bytes
    assert records.algorithm_record(fields, algorithm) == record

    copy = Path(shutil.copy(VERSION_1, tmp_path))
    tune(4)
    save_plans(copy)
    assert saved_rows(copy) == [4, 32, 1024]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(path, encoding):
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    path.write_text(text, encoding, newline="\r\n")
    assert load_plans(path) == 1
    assert choice(1034) == ("toy", 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"torch": "2.0"}, r"torch 2.0 \(here 2"),
        ({"device": "Other [b]"}, r"another device, Other \[b\]"),
    ],
)
def test_plans_of_another_machine_are_ignored_and_kept(path, change, cause):
    edit(path, lambda document: document["machines"][0]["machine"].update(change))
    with pytest.warns(RuntimeWarning, match=cause):
        assert load_plans(path) == 0
    assert choice(1034) == ("cpu", None)
    tune(4)
    save_plans(path)
    assert saved_rows(path) == [4, 1024]


def test_a_file_that_is_cut_anywhere(path):
    whole = path.read_bytes().rstrip()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.warns(RuntimeWarning, match="cut short" if length else "holds no plans"):
            assert load_plans(path) == 0
    assert choice(1034) == ("cpu", None)


def test_saving_keeps_a_damaged_file_aside(path):
    tune(4)
    for number in (1, 2):
        path.write_bytes(damaged := path.read_bytes()[: -10 * number])
        with pytest.warns(RuntimeWarning, match=f"cut short.*kept in .*damaged-{number}"):
            save_plans(path)
        assert path.with_name(f"plans.json.damaged-{number}").read_bytes() == damaged
        assert saved_rows(path) == [4]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"format": "ep-gemm-plans", "version": 2, "gpus": {}}', "format version 2"),
        (b'{"hidden_size": 7168}', "not a plan file"),
        (b"[1, 2]", "not a plan file"),
        (b"my notes", "not a plan file"),
        (b"\x80\x04\x95\xff\xfe\x00binary", "not a plan file"),
        (b"[" * 100_000, "not a plan file"),
    ],
    ids=["newer", "config", "list", "text", "binary", "deep"],
)
def test_a_foreign_file_is_never_overwritten(path, content, cause, monkeypatch):
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match=cause):
        assert load_plans(path) == 0
    with pytest.raises(ep.InputError, match=cause):
        save_plans(path)
    monkeypatch.setenv("EP_GEMM_PLANS", str(path))
    ep.gemm.clear()
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert tune(4) == tune(40) == ("toy", 2)
    assert len(caught) == 2  # one for loading, one for saving
    assert path.read_bytes() == content


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("wrong", [None, -1, 2**70, 1.5, "text", [], [[]], {}], ids=repr)
def test_no_wrong_value_stops_a_gemm(monkeypatch, tmp_path, wrong):
    document, path = json.loads(VERSION_1.read_text()), tmp_path / "plans.json"
    own = [dict(part["machine"]) for part in document["machines"]]
    monkeypatch.setattr(machine, "identity", lambda device: own[0])
    monkeypatch.setattr(machine, "local_identities", lambda like: own)
    for container, key in list(places(document)):
        right, container[key] = container[key], wrong
        path.write_text(json.dumps(document))
        container[key] = right
        ep.gemm.clear()
        with warnings.catch_warnings(action="ignore"):
            load_plans(path)
            plans.run(problem := simple_gemm([1034]))
        assert problem.out.eq(8).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"traits": {"stages": "2"}}, "stages is '2'"),
        ({"traits": {"colour": 2}}, "'colour' is unknown"),
        ({"traits": {"stages": 9}}, "does not support stages=9"),
        ({"engine": "gone"}, "its engine, 'gone'"),
    ],
)
def test_an_unusable_plan_is_ignored_with_its_cause(path, change, cause):
    edit(path, lambda document: document["machines"][0]["plans"][0].update(change))
    with pytest.warns(RuntimeWarning, match=cause):
        load_plans(path)
        assert choice(1034) == ("cpu", None)
    assert tune(1034) == ("toy", 2)


@pytest.mark.parametrize(("name", "value"), [("rows", 1034), ("kind", "Forward"), ("inputs", "8")])
def test_so_is_a_plan_that_no_gemm_can_match(path, name, value):
    edit(
        path, lambda document: document["machines"][0]["plans"][0]["product"].update({name: value})
    )
    with pytest.warns(RuntimeWarning, match=f"{name} is {value!r}"):
        assert load_plans(path) == 0


def test_a_loaded_plan_does_not_undo_a_newer_one(path, toy, tmp_path):
    load_plans(path)
    edit(path, lambda document: document["machines"][0]["plans"][0].update(traits={"stages": 3}))
    assert save_plans(path) == save_plans(tmp_path / "new" / "copy.json") == 1
    assert saved_rows(tmp_path / "new" / "copy.json") == [1024]
    load_plans(path)
    assert choice(1034) == ("toy", 3)
    ep.gemm.clear()
    tune(1034)
    save_plans(path)
    load_plans(path)
    assert choice(1034) == ("toy", 2)


def test_the_named_file_is_loaded_and_merged_into(path, monkeypatch):
    monkeypatch.setenv("EP_GEMM_PLANS", str(path))
    assert choice(1419) == ("toy", 2)
    tune(4)
    assert saved_rows(path) == [4, 1024]


def test_a_named_file_that_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("EP_GEMM_PLANS", "~/new/plans.json")
    with pytest.warns(RuntimeWarning, match="EP_GEMM_PLANS: .*No such file"):
        choice(4)
    ep.gemm.clear()
    tune(4)
    assert saved_rows(tmp_path / "new" / "plans.json") == [4]


def test_paths_that_cannot_serve(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for call in (load_plans, save_plans):
        for wrong in (
            tmp_path,
            tmp_path / "pipe",
            tmp_path / "pipe" / "x",
            f"{tmp_path}/new/",
            "",
            None,
            b"x",
        ):
            with pytest.raises(ep.InputError, match=r"path is|cannot (read|save) plans"):
                call(wrong)
    with pytest.raises(ep.InputError, match=r"nowhere\.json: No such file"):
        load_plans(tmp_path / "nowhere.json")
    assert (tmp_path / "pipe").is_fifo()


def test_a_huge_file_is_neither_read_nor_replaced(path):
    os.truncate(path, 1 << 36)
    tune(4)
    with pytest.raises(ep.InputError, match="it has 68,719,476,736 bytes"):
        save_plans(path)
    with pytest.warns(RuntimeWarning, match="it has 68,719,476,736 bytes"):
        load_plans(path)
    assert path.stat().st_size == 1 << 36


def test_saving_keeps_links_and_permissions(path):
    path.chmod(0o640)
    (link := path.with_name("link.json")).symlink_to(path)
    tune(4)
    save_plans(link)
    assert link.is_symlink() and saved_rows(path) == [4, 1024]
    assert path.stat().st_mode & 0o777 == 0o640


def test_any_user_can_take_the_lock(path):
    tune(4)
    modes, replace = [], plan_file._replace
    with pytest.MonkeyPatch.context() as patch:
        lock = path.with_name(".plans.json.lock")
        patch.setattr(
            plan_file, "_replace", lambda *a: (modes.append(lock.stat().st_mode), replace(*a))
        )
        save_plans(path)
    assert [mode & 0o777 for mode in modes] == [0o666]


def test_a_read_only_file_is_left_alone(path, monkeypatch):
    path.chmod(0o444)
    if os.geteuid() == 0:  # who may write to anything
        monkeypatch.setattr(os, "access", lambda name, _: bool(os.stat(name).st_mode & 0o200))
    tune(4)
    with pytest.raises(ep.InputError, match="read-only"):
        save_plans(path)
    assert saved_rows(path) == [1024]


def test_a_failed_save_leaves_the_file_whole(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    tune(4)
    lock = path.with_name(".plans.json.lock")
    monkeypatch.setattr(plan_file, "_LOCK_SECONDS", 0.1)
    with filelock.FileLock(lock), pytest.raises(ep.InputError, match="lock"):
        save_plans(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ep.InputError, match="No space left"):
        save_plans(path)
    assert saved_rows(path) == [1024]
    assert set(path.parent.iterdir()) - {lock} == {path}
