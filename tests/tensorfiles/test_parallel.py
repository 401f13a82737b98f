import errno
import json
import math
import os
import struct

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dlprof
from dlprof.errors import DataError
from dlprof.system import pagecache
from dlprof.tensorfiles import contents, parallel
from dlprof.tensorfiles.checkpoints import DTYPES, read_header

KINDS = [kind for kind, (name, _) in DTYPES.items() if hasattr(torch, name)]
SPECS = st.lists(
    st.tuples(st.sampled_from(KINDS), st.lists(st.integers(0, 5), max_size=3)), max_size=8
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "model.safetensors"


def pack(header, data, padding=0):
    text = json.dumps(header).encode() + b" " * padding
    return struct.pack("<Q", len(text)) + text + data


def build(specs):
    """In any order and with no padding, which the library's own writer never does."""
    header, data, random = {"__metadata__": {"by": "test"}}, b"", np.random.default_rng(0)
    for nth, (kind, shape) in enumerate(specs):
        shape = [*shape, 2] if kind == "F4" else shape
        size = math.prod(shape) * DTYPES[kind][1] // 8
        header[f"t{nth}é"] = {
            "dtype": kind,
            "shape": shape,
            "data_offsets": [len(data), len(data) + size],
        }
        data += random.integers(0, 2 if kind == "BOOL" else 256, size, np.uint8).tobytes()
    return header, data


def write(path, data):
    path.unlink(missing_ok=True)  # the library's tensors may still map the last one
    path.write_bytes(data)


@settings(max_examples=200)
@given(specs=SPECS, padding=st.integers(0, 7))
def test_it_equals_the_safetensors_library(path, specs, padding):
    write(path, pack(*build(specs), padding))
    ours = dlprof.load_tensors(path)
    assert contents.digests(ours) == contents.digests(safetensors.torch.load_file(path))
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in ours.values())


JUNK = st.sampled_from(
    [None, -1, 2**64, 1.5, "F32", "?", [], [3], [-1, 2], [0, 2**62], [2**40] * 2, {}, True]
)


@settings(max_examples=300)
@given(specs=SPECS.filter(bool), data=st.data())
def test_a_damaged_file_is_refused_by_name_or_read_as_the_library_reads_it(path, specs, data):
    header, body = build(specs)
    damage = data.draw(st.sampled_from(["cut", "flip", "dtype", "shape", "data_offsets"]))
    if damage in header["t0é"]:
        header["t0é"][damage] = data.draw(JUNK)
    content = bytearray(pack(header, body))
    at = data.draw(st.integers(0, len(content) - 1))
    if damage == "flip":
        content[at] ^= data.draw(st.integers(1, 255))
    write(path, content[:at] if damage == "cut" else content)
    try:
        ours = dlprof.load_tensors(path)
    except DataError as error:
        assert str(path) in str(error)
        with pytest.raises(Exception):  # noqa: B017
            safetensors.torch.load_file(path)
    else:
        assert contents.digests(ours) == contents.file_digests(path, "safetensors")
        assert damage != "cut"


def two(first, second):
    return {
        name: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]}
        for name, (a, b) in zip("ab", (first, second), strict=True)
    }


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (struct.pack("<Q", 2**60) + b"{}", "claims to be"),
        (pack(two((0, 4), (2, 6)), bytes(6)), "'b' overlaps"),
        (pack(two((0, 4), (4, 2**50)), bytes(6)), "it is truncated"),
        (pack(two((0, 4), (5, 6)), bytes(6)), "follows a gap"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"", "truncated"),
    ],
)
def test_the_fault_is_named(path, content, why):
    write(path, content)
    with pytest.raises(DataError, match=why):
        dlprof.load_tensors(path)


@pytest.fixture
def large(tmp_path):
    tensors = {"a": torch.rand(5_000_001), "b": torch.arange(1_234_567), "c": torch.tensor(True)}
    safetensors.torch.save_file(tensors, tmp_path / "large.safetensors")
    return tmp_path / "large.safetensors", contents.digests(tensors)


def test_cold_and_warm_reads_agree_and_outlive_the_file(large, tmp_path):
    file, expected = large
    for is_cold in (True, False):
        pagecache.prepare(file, is_cold)
        loaded = dlprof.load_tensors(file)
    file.write_bytes(b"gone")
    assert contents.digests(loaded) == expected
    loaded["a"] += 1
    torch.save(loaded["c"], tmp_path / "one.pt")
    assert (tmp_path / "one.pt").stat().st_size < 4096


@pytest.mark.parametrize("refusal", [None, errno.EINVAL])
def test_a_file_that_is_not_cached_is_read_directly_or_else_plainly(large, monkeypatch, refusal):
    preadv, direct = os.preadv, []

    def watched(fd, *args):
        import fcntl

        direct.append(bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT))
        if direct[-1] and refusal:
            raise OSError(refusal, "no O_DIRECT here")
        return preadv(fd, *args)

    monkeypatch.setattr(pagecache, "cached_share", lambda _: 0.0)
    monkeypatch.setattr(os, "preadv", watched)
    assert contents.digests(dlprof.load_tensors(large[0])) == large[1]
    assert any(direct)


def test_the_staged_path_for_devices_gives_the_same_tensors_each_on_its_own(large):
    with torch.inference_mode():
        loaded = parallel.load_staged(large[0], read_header(large[0]), torch.device("cpu"), True)
    assert contents.digests(loaded) == large[1]
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in loaded.values())


def test_what_was_loaded_can_be_saved_whole(large, tmp_path):
    loaded = dlprof.load_tensors(large[0])
    torch.save(loaded, tmp_path / "again.pt")
    safetensors.torch.save_file(loaded, tmp_path / "again.safetensors")
    assert contents.digests(torch.load(tmp_path / "again.pt")) == large[1]
    assert (tmp_path / "again.safetensors").read_bytes() == large[0].read_bytes()


def test_shards_load_from_their_index_or_folder(tmp_path):
    for name in "ab":
        safetensors.torch.save_file({name: torch.ones(2)}, tmp_path / f"{name}.safetensors")
    assert list(dlprof.load_tensors(tmp_path)) == ["a", "b"]
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"b": "b.safetensors"}}), "utf-8-sig")
    assert list(dlprof.load_tensors(tmp_path)) == list(dlprof.load_tensors(index)) == ["b"]
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(DataError, match=r"b\.safetensors, which .* is missing"):
        dlprof.load_tensors(index)
