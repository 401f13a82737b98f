"""Conda's and uv's Pythons are built against an old glibc, and their `os` lacks newer calls."""

import os

import pytest

from dlprof.system import mappings, pagecache


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    for name in ("memfd_create", "RWF_NOWAIT"):
        monkeypatch.delattr(os, name, raising=False)


def test_a_blank_file_is_made():
    with open(descriptor := mappings.blank_file(5000), "rb") as file:
        assert file.read() == bytes(5000) and not os.get_inheritable(descriptor)


def test_the_page_cache_is_asked_about_a_read_only_file(tmp_path, monkeypatch):
    monkeypatch.setattr(pagecache, "_may_inspect", lambda _: False)
    (path := tmp_path / "data").write_bytes(os.urandom(1 << 22))
    if (warm := pagecache.prepare(path, is_cold=False)) is None:
        pytest.skip("this filesystem has no reads that do not block")
    assert warm == 1
