"""A folder always holds one whole checkpoint, and what is damaged in it is refused."""

import contextlib
import json
import os
import shutil
import threading
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from stored_models import assert_weights, build, is_same, small_exchange, weights_of
from support import job
from support.crowd import Crowd
from support.pool import on_ranks

import ep
from ep.nn.checkpoint import load_safetensors, load_state, save_safetensors, save_state


def save_model_state(model, folder):
    ranks = job.subgroups[model[1].exchange.group.size]
    save_state({"model": model}, folder, process_group=ranks)


def load_model_state(model, folder):
    load_state({"model": model}, folder)


both_formats = pytest.mark.parametrize(
    ("save", "load"),
    [(save_model_state, load_model_state), (save_safetensors, load_safetensors)],
    ids=["state", "safetensors"],
)


def save_after_init_alone(rank, folder):
    exchange = small_exchange(ep.init("cpu"))
    for seed in (0, 1):  # the text is longer than a message between the ranks
        save_state({"model": build(exchange, seed), "rank": rank, "text": '"' * 99_999}, folder)
    state = {"model": build(exchange, 2), "rank": None}
    load_state(state, folder)
    assert is_same(state["model"].state_dict(), build(exchange, 1).state_dict())
    assert state["rank"] == rank and not dist.is_initialized()


def test_a_save_needs_no_process_group(tmp_path):
    with Crowd(2, save_after_init_alone, tmp_path) as ranks:
        ranks.results([0, 1])
    assert "model.1.experts.0.down_proj" in (text := (tmp_path / "index.json").read_text())
    assert "model.1.experts.3.down_proj" in text


@on_ranks(2)
def test_a_process_group_that_lacks_experts_is_refused(group, tmp_path):
    model, other = (build(small_exchange(group), seed) for seed in (0, 1))
    save_model_state(model, tmp_path)
    if group.rank == 0:
        with pytest.raises(ep.InputError, match="hold 2 of 4 experts"):
            save_state({"model": other}, tmp_path, process_group=job.subgroups[1])
    job.barrier()
    load_model_state(other, tmp_path)
    assert_weights(other, weights_of(model))


@contextlib.contextmanager
def copying_at_each_step(folder, copies):
    """Each copy is what a kill would leave."""
    is_copying = False

    def then_copy(function):
        def call(*args, **kwargs):
            nonlocal is_copying
            function(*args, **kwargs)
            if not is_copying:
                is_copying = True
                with contextlib.suppress(shutil.Error):  # the other rank's files come and go
                    shutil.copytree(folder, copies / f"{time.monotonic_ns():020}")
                is_copying = False

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, then_copy(getattr(os, name)))
        patch.setattr(safetensors.torch, "save_file", then_copy(safetensors.torch.save_file))
        yield


def before_writing(action):
    write, patch = (
        safetensors.torch.save_file,
        job.cleanup.enter_context(pytest.MonkeyPatch.context()),
    )
    patch.setattr(safetensors.torch, "save_file", lambda *a, **k: (action(), write(*a, **k)))
    return patch


@both_formats
@on_ranks(2)
def test_a_killed_save_leaves_the_old_or_the_new(group, save, load, tmp_path):
    exchange, folder, copies = small_exchange(group), tmp_path / "run", tmp_path / "copies"
    old, new, model = (build(exchange, seed) for seed in range(3))
    save(old, folder)
    job.barrier()
    if group.rank == 0:
        with copying_at_each_step(folder, copies):
            save(new, folder)
    else:
        patch = before_writing(lambda: time.sleep(0.2))
        save(new, folder)
        patch.undo()
    job.barrier()
    saves, outcomes = [weights_of(old), weights_of(new)], []
    for copy in sorted(copies.iterdir()):
        load(model, copy)
        found = weights_of(model)
        outcomes.append([is_same(found, each) for each in saves].index(True))
        save(old, copy)
        job.barrier()
        assert len(os.listdir(copy)) == len(os.listdir(folder))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@on_ranks(1)
def test_a_killed_first_save_does_not_block_a_restart(group, tmp_path):
    saved, model = (build(small_exchange(group), seed) for seed in (0, 1))
    with copying_at_each_step(tmp_path / "run", tmp_path / "copies"):
        save_state({"model": saved, "step": 1}, tmp_path / "run", process_group=job.subgroups[1])
    steps = []
    for copy in sorted((tmp_path / "copies").iterdir()):
        load_state(state := {"model": model, "step": 0}, copy, missing_ok=True)
        steps.append(state["step"])
    assert steps == sorted(steps) and set(steps) == {0, 1}


@both_formats
@on_ranks(2)
def test_one_ranks_failed_write_fails_all(group, save, load, tmp_path):
    old, new = (build(small_exchange(group), seed) for seed in (0, 1))
    save(old, tmp_path)
    job.barrier()
    names = set(os.listdir(tmp_path))
    job.barrier()
    if group.rank == 1:
        before_writing(lambda: os.write(-1, b""))
    with pytest.raises(ep.Error, match=r"failed on rank 1: .* Bad file descriptor"):
        save(new, tmp_path)
    job.barrier()
    load(new, tmp_path)
    assert_weights(new, weights_of(old))
    assert set(os.listdir(tmp_path)) == names


@both_formats
@on_ranks(1)
def test_what_killed_saves_left_is_removed(group, save, load, tmp_path):
    kept = {".notes", "notes.partial"}
    for name in (".tmpA1b2C3", "a" * 32 + ".partial", "index.json.partial", *kept):
        (tmp_path / name).write_text("")
    save(build(small_exchange(group), 0), tmp_path)
    names = {name for name in os.listdir(tmp_path) if not name.endswith((".safetensors", ".json"))}
    assert names == kept


@both_formats
@on_ranks(1)
def test_a_flipped_bit_is_refused(group, save, load, tmp_path):
    """Or it is in a place that means nothing."""
    saved, model = (build(small_exchange(group), seed) for seed in (0, 1))
    save(saved, tmp_path)
    before, expected = weights_of(model), weights_of(saved)
    for path in tmp_path.iterdir():
        data = path.read_bytes()
        header = len(data) if path.suffix == ".json" else 8 + int.from_bytes(data[:8], "little")
        for place in (*range(0, header, 17), *range(header, len(data), 509)):
            flipped = bytearray(data)
            flipped[place] ^= 1 << place % 8
            path.write_bytes(flipped)
            try:
                load(model, tmp_path)
            except ep.InputError as error:
                assert place < header or f"{path} is damaged" in str(error)
                assert is_same(dict(model.cpu().named_parameters()), before)
                model.to(group.device)
            else:
                assert place < header
                assert_weights(model, expected)
                model.load_state_dict(before)
        path.write_bytes(data)


def test_a_changed_value_is_refused(tmp_path):
    save_state({"step": 6}, tmp_path)
    index = tmp_path / "index.json"
    index.write_text(index.read_text().replace('"step": 6', '"step": 7'))
    with pytest.raises(ep.InputError, match=r"index\.json is damaged"):
        load_state({"step": 0}, tmp_path)


@on_ranks(2)
def test_files_of_two_saves_are_refused(group, tmp_path):
    for seed in (0, 1):
        save_safetensors(model := build(small_exchange(group), seed), tmp_path / str(seed))
    job.barrier()
    if group.rank == 0:
        shutil.copy(tmp_path / "1" / "rank-00001-of-00002.safetensors", tmp_path / "0")
    job.barrier()
    with pytest.raises(ep.InputError, match="are of different saves"):
        load_safetensors(model, tmp_path / "0")


@both_formats
@on_ranks(2)
def test_a_folder_for_each_rank_is_refused(group, save, load, tmp_path):
    (folder := tmp_path / str(group.rank)).mkdir()
    with pytest.raises(ep.InputError, match="all ranks must name one folder"):
        save(build(small_exchange(group), 0), folder)
    assert not os.listdir(folder)


def test_tensor_files_without_an_index_are_no_fresh_start(tmp_path):
    save_state({"x": torch.ones(2)}, tmp_path)
    (tmp_path / "index.json").unlink()
    with pytest.raises(ep.InputError, match=r"safetensors, but no index\.json"):
        load_state({"x": torch.ones(2)}, tmp_path, missing_ok=True)


def test_a_save_does_not_replace_another_state(tmp_path):
    save_state({"weights": torch.ones(2), "ema": torch.ones(2), "log": [torch.ones(1)]}, tmp_path)
    for other in ({"moments": torch.ones(2)}, {"weights": torch.ones(2)}):
        with pytest.raises(ep.InputError, match="holds ema, which this save lacks"):
            save_state(other, tmp_path)
    save_state({"weights": torch.ones(2), "ema": torch.ones(2), "log": []}, tmp_path)
    load_state(state := {"weights": torch.zeros(2)}, tmp_path)
    with pytest.raises(ep.InputError, match="which this save lacks"):
        save_state({"moments": torch.ones(2)}, tmp_path)
    save_state(state, tmp_path)  # a run that has resumed may drop a part


@pytest.mark.parametrize("index", [{"weight_map": {}}, {"version": 3}], ids=["foreign", "newer"])
def test_a_save_does_not_replace_another_index(tmp_path, index):
    (tmp_path / "index.json").write_text(json.dumps(index))
    with pytest.raises(ep.InputError, match="is not a checkpoint's index"):
        save_state({"step": 1}, tmp_path)
    assert json.loads((tmp_path / "index.json").read_text()) == index


def test_saves_take_turns(tmp_path):
    def save(value):
        for _ in range(10):
            save_state({"x": torch.full((9,), value), "value": value}, tmp_path)
        done.append(value)

    done, threads = [], [threading.Thread(target=save, args=[value]) for value in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    load_state(state := {"x": torch.full((9,), -1), "value": None}, tmp_path)
    assert len(done) == 3 and state["x"].tolist() == [state["value"]] * 9


@both_formats
@on_ranks(2)
def test_a_pending_error_stops_a_save(group, save, load, tmp_path):
    model = build(small_exchange(group, max_tokens=4), 0)
    ids = torch.full((2, 2), 99 if group.rank == 0 else 1, device=group.device)
    with torch.no_grad():
        model[1].experts(torch.ones(2, 16, device=group.device), ids, None, static=True)
    with pytest.raises(ep.InputError, match=r"saving in .* failed"):
        save(model, tmp_path)
    assert not os.listdir(tmp_path)


@on_ranks(2)
def test_the_two_formats_do_not_replace_each_other(group, tmp_path):
    first, second, model = (build(small_exchange(group), seed) for seed in range(3))
    save_safetensors(first, tmp_path)
    state = {"model": second, "own": torch.tensor(group.rank)}
    save_state(state, tmp_path, process_group=job.subgroups[2])
    with pytest.raises(ep.InputError, match="it holds state-"):
        save_safetensors(model, tmp_path)
    for load, saved in ((load_safetensors, first), (load_model_state, second)):
        load(model, tmp_path)
        assert_weights(model, weights_of(saved))
