"""A training state's files: what comes back, and what a damaged one is told."""

import gc
import json
import os
import pickle
import struct
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import ep
from ep.comm.collectives import HostCollectives
from ep.nn.checkpoint import folders, load_safetensors, load_state, save_state, state_files

VALUES = {"step": 7, "betas": (0.9, 1e-8), "name": "é\n", "best": float("inf"), "none": None}
VALUES |= {"nested": [{3: (1, [2])}, True], "pair": ({4: None}, 1)}


def make_state(seed):
    torch.manual_seed(seed)
    tensors = {"scalar": torch.rand(()), "empty": torch.zeros(0, 3), "a@1,": torch.randint(9, (4,))}
    values = VALUES if seed == 0 else dict.fromkeys(VALUES, 0) | {"nested": [{3: 0}, 0]}
    return {"model": nn.Linear(3, 2), "tensors": tensors, "values": dict(values)}


def assert_state(state, seed):
    expected = make_state(seed)
    torch.testing.assert_close(state["model"].state_dict(), expected["model"].state_dict())
    torch.testing.assert_close(state["tensors"], expected["tensors"])
    assert state["values"] == expected["values"]


@pytest.fixture
def folder(tmp_path):
    save_state(make_state(0), tmp_path / "run")
    return tmp_path / "run"


def tensor_file(folder):
    (path,) = folder.glob("*.safetensors")
    return path


def test_a_group_that_is_dropped_during_a_save(tmp_path):
    held = [ep.Group(HostCollectives(), "cpu")]

    class Forgetful(nn.Linear):
        def state_dict(self, *args, **options):
            held.clear()
            gc.collect()
            return super().state_dict(*args, **options)

    with mock.patch.object(folders, "widest_group", lambda: next(iter(held), None)):
        save_state({"model": Forgetful(3, 2)}, tmp_path)
    assert not held and tensor_file(tmp_path)


def test_a_state_comes_back_as_it_was(folder):
    state = make_state(1)
    load_state(state, folder)
    assert_state(state, 0)


def test_a_save_replaces_the_last_only_once_it_is_whole(folder, monkeypatch):
    (folder / "notes.txt").write_text("the user's")

    def fill_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(state_files, "write_index", fill_disk)
        with pytest.raises(ep.Error, match=r"saving in .*run failed .*: No space left"):
            save_state(make_state(2), folder)
    load_state(state := make_state(1), folder)
    assert_state(state, 0)
    save_state(make_state(2), folder)
    load_state(state, folder)
    assert_state(state, 2)
    assert set(os.listdir(folder)) == {"index.json", "notes.txt", tensor_file(folder).name}


def test_a_value_that_would_need_a_pickle_is_not_saved(folder):
    with pytest.raises(ep.InputError, match="device holds a device; a state may hold"):
        save_state({"device": torch.device("cpu")}, folder)


def test_a_missing_checkpoint(tmp_path):
    state = make_state(1)
    for folder in (tmp_path, tmp_path / "new"):
        load_state(state, folder, missing_ok=True)
        with pytest.raises(ep.InputError, match="holds no checkpoint"):
            load_state(state, folder)
    assert_state(state, 1)
    (tmp_path / "file").touch()
    with pytest.raises(ep.InputError, match="file cannot be read as a folder: Not a directory"):
        load_state(state, tmp_path / "file", missing_ok=True)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_nothing_is_unpickled(folder, tmp_path):
    marker = Marker(tmp_path / "unpickled")
    dcp.save({"step": marker}, checkpoint_id=tmp_path / "torch")
    with pytest.raises(ep.InputError, match="torch's own format"):
        load_state({"step": 0}, tmp_path / "torch", missing_ok=True)
    torch.save(marker, tensor_file(folder))
    with pytest.raises(ep.InputError, match="not a whole safetensors file"):
        load_state(make_state(1), folder)
    with pytest.raises(ep.InputError, match="not a whole safetensors file"):
        load_safetensors(nn.Linear(3, 2), tensor_file(folder))
    (folder / "index.json").write_bytes(pickle.dumps(marker))
    with pytest.raises(ep.InputError, match="not a checkpoint's index"):
        load_state(make_state(1), folder)
    assert not marker.path.exists()


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


DAMAGED_TENSORS = {
    "cut short": (lambda path: os.truncate(path, path.stat().st_size - 1), "not a whole"),
    "empty": (lambda path: path.write_bytes(b""), "not a whole"),
    "huge header": (
        lambda path: path.write_bytes(struct.pack("<Q", 1 << 60) * 2),
        "(?i)too ?large",
    ),
    "folder": (replace_with(os.mkdir), "is a folder"),
    "pipe": (replace_with(os.mkfifo), "is a pipe"),
    "unreadable": (replace_with(lambda path: path.symlink_to(path)), "cannot be read: Too many"),
    "lost": (replace_with(lambda path: path.symlink_to("lost")), "cannot be read: No such file"),
}


@pytest.mark.parametrize("damage", DAMAGED_TENSORS)
def test_a_damaged_tensor_file_is_named(folder, damage):
    spoil, cause = DAMAGED_TENSORS[damage]
    spoil(path := tensor_file(folder))
    state = make_state(1)
    for load, target in ((load_state, state), (load_safetensors, state["model"])):
        with pytest.raises(ep.InputError, match=cause) as error:
            load(target, folder)
        assert path.name in str(error.value)
    assert_state(state, 1)


def edited(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DAMAGED_INDEXES = {
    "cut short": (lambda path: os.truncate(path, 40), "not a checkpoint's index: .* line 1"),
    "huge": (lambda path: os.truncate(path, 1 << 30), "1,073,741,824 bytes"),
    "deep": (lambda path: path.write_text("[" * 100_000), "not a checkpoint's index: .*recursion"),
    "folder": (replace_with(os.mkdir), "index.json is a folder"),
    "newer": (edited(version=3), "its version is 3"),
    "other JSON": (lambda path: path.write_text("[]"), "it must have a version"),
    "a path": (edited(files=["../other.safetensors"]), "lists the file '../other"),
    "no files": (edited(files=[]), "hold 0 elements of model.weight"),
    "no shapes": (edited(shapes={}), "for which the index has no place"),
    "bad shape": (edited(shapes={"model.bias": [-1]}), r"the shape of model.bias is \[-1\]"),
    "bad value": (edited(values={"values.step": {"dict": [1]}}), "not a tagged tuple or dict"),
}


@pytest.mark.parametrize("damage", DAMAGED_INDEXES)
def test_a_damaged_index_is_explained(folder, damage):
    spoil, cause = DAMAGED_INDEXES[damage]
    spoil(folder / "index.json")
    with pytest.raises(ep.InputError, match=cause):
        load_state(state := make_state(1), folder, missing_ok=True)
    assert_state(state, 1)


def test_a_chunk_outside_its_tensor_is_refused(folder):
    tensors = safetensors.torch.load(tensor_file(folder).read_bytes())
    tensors["model.bias@1,"] = tensors.pop("model.bias@0,")
    safetensors.torch.save_file(tensors, tensor_file(folder))
    with pytest.raises(ep.InputError, match=r"holds \[2\] at \[1\] of model.bias, which is \[2\]"):
        load_state(make_state(1), folder)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"tensors": {"other": torch.zeros(1)}}, "Missing key.*tensors.other"),
        ({"tensors": {"scalar": torch.zeros(5)}}, r"mismatch.*\[5\].*tensors.scalar"),
        ({"tensors": {"scalar": torch.tensor(1)}}, "tensors.scalar has dtype torch.float32"),
        ({"tensors": {"scalar": 1.0}}, "tensors.scalar"),
        ({"values": {"step": torch.tensor(1)}}, "values.step is a tensor in only one"),
    ],
)
def test_a_state_of_another_form_is_left_unchanged(folder, entries, cause):
    state = make_state(1)
    with pytest.raises(ep.InputError, match=f"does not fit this state: .*{cause}"):
        load_state({"model": state["model"], **entries}, folder)
    assert_state(state, 1)
