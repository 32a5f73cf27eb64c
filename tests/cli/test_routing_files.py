"""Routing files, as people save them."""

import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import ep
from ep.testing.models import MODELS, Model
from ep.testing.routing import GRANITE_PROSE, read_routing

MODEL = Model(hidden=8, intermediate=8, experts=4, top_k=2)
IDS = np.array([[0, 3], [2, 1], [1, 0]])
WEIGHTS = np.array([[0.75, 0.25], [0.5, 0.5], [1.0, 0.0]])


def test_the_recording():
    routing = read_routing(GRANITE_PROSE, MODELS["granite-1b"])
    assert routing.ids.shape == routing.weights.shape == (3, 4096, 8)
    assert np.allclose(routing.weights.sum(-1), 1, atol=1e-2)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("id_type", ["int8", "uint8", "uint64", ">i4"])
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda array: array[None]])
def test_types_and_orders(tmp_path, save, id_type, arrange):
    path = tmp_path / "routing.npz"
    ids, weights = arrange(IDS.astype(id_type)), arrange(WEIGHTS.astype("float16"))
    save(path, topk_idx=ids, topk_weights=weights, notes=np.array([{"never": "read"}]))
    routing = read_routing(path, MODEL)
    assert routing.ids.tolist() == [IDS.tolist()]
    assert routing.weights.tolist() == [WEIGHTS.tolist()]


def test_ids_alone_get_equal_weights(tmp_path):
    np.save(tmp_path / "ids.npy", [[0, -1], [2, 3]])
    assert read_routing(tmp_path / "ids.npy", MODEL).weights.tolist() == [[[0.5, 0], [0.5, 0.5]]]


def test_a_layers_array_marks_the_first_axis(tmp_path):
    np.savez(tmp_path / "r.npz", topk_idx=np.stack([IDS, IDS]), layers=[0, 5])
    assert read_routing(tmp_path / "r.npz", MODEL).ids.shape == (2, 3, 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": IDS}, r"no array topk_idx, only \['arr_0'\]"),
        ({"topk_idx": IDS * 1.0}, "must hold integers"),
        ({"topk_idx": IDS.T}, r"shape \[2, 3\].*tokens, 2\]"),
        ({"topk_idx": IDS[:0]}, "at least one token"),
        ({"topk_idx": IDS + 1}, r"topk_idx\[0, 1\] is 4.*from 0 to 3"),
        ({"topk_idx": IDS - 2}, r"topk_idx\[0, 0\] is -2"),
        ({"topk_idx": IDS, "topk_weights": WEIGHTS[:2]}, "topk_idx's shape"),
        ({"topk_idx": IDS, "topk_weights": WEIGHTS + np.nan}, r"topk_weights\[0, 0\] is nan"),
        ({"topk_idx": np.array([IDS, None], dtype=object)}, "allow_pickle"),
    ],
)
def test_bad_contents(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ep.InputError, match=f"bad.npz.*{message}"):
        read_routing(tmp_path / "bad.npz", MODEL)


def test_files_that_are_no_routing(tmp_path):
    path = tmp_path / "bad.npz"
    for content in (b"", b"0,1\n2,3\n", GRANITE_PROSE.read_bytes()[:5000]):
        path.write_bytes(content)
        with pytest.raises(ep.InputError, match=r"not an \.npz|not a zip file"):
            read_routing(path, MODEL)
    with pytest.raises(ep.InputError, match="Is a directory"):
        read_routing(tmp_path, MODEL)


def header(shape, descr="<i8"):
    text = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text


@pytest.mark.parametrize(
    ("start", "method", "message"),
    [
        (header((1 << 30, 2)), zipfile.ZIP_DEFLATED, "the limit is 134,217,728 numbers"),
        (header((3, 2), "S1000000000"), zipfile.ZIP_DEFLATED, "the limit is 134,217,728 numbers"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", zipfile.ZIP_DEFLATED, "header .* is damaged"),
        (b"no array", zipfile.ZIP_DEFLATED, "header of topk_idx is damaged"),
        (header((3, 2)), zipfile.ZIP_BZIP2, "compressed in a way"),
    ],
    ids=["shape", "dtype", "header", "no array", "bzip2"],
)
def test_a_small_file_that_would_unpack_to_a_huge_one(tmp_path, start, method, message):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", method, compresslevel=1) as archive:
        archive.writestr("topk_idx.npy", start + bytes(16 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(ep.InputError, match=message):
            read_routing(tmp_path / "bomb.npz", MODEL)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_lone_array_over_the_limit(tmp_path):
    with (tmp_path / "huge.npy").open("wb") as file:
        file.truncate(file.write(header((1 << 27, 2), "<i1")) + (1 << 28))
    with pytest.raises(ep.InputError, match="the limit is 134,217,728 numbers"):
        read_routing(tmp_path / "huge.npy", MODEL)


@pytest.mark.filterwarnings("ignore")  # numpy's and Python's, about odd headers
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_file_that_is_cut_or_changed_anywhere(tmp_path, save):
    whole, path = io.BytesIO(), tmp_path / "bad"
    save(whole, IDS) if save is np.save else save(whole, topk_idx=IDS)
    data = whole.getvalue()
    for place in range(len(data)):
        path.write_bytes(data[:place])
        with pytest.raises(ep.InputError, match=r"cannot be used: \w"):
            read_routing(path, MODEL)
        for bits in (1, 0x80):
            path.write_bytes(data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :])
            try:
                ids = read_routing(path, MODEL).ids
            except ep.InputError:
                continue
            assert save is np.save or ids.tolist() == [IDS.tolist()]  # only .npz has a checksum
