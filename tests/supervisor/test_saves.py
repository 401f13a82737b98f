"""Which open files keep a trial from being cut."""

from types import SimpleNamespace

import pytest

from dlprof.supervisor.nodes.watched import SaveDetector


def writing(pid, path):
    file = SimpleNamespace(path=str(path), fd=9, mode="r+")
    return SimpleNamespace(pid=pid, open_files=lambda: [file])


@pytest.mark.parametrize(("workers_file", "is_saving"), [("log", False), ("checkpoint", True)])
def test_a_file_that_a_worker_inherited_from_a_held_rank_is_no_save(
    workers_file, is_saving, tmp_path
):
    processes = [writing(1, tmp_path / "log"), writing(2, tmp_path / workers_file)]
    saving = SaveDetector(tmp_path / "scratch").in_progress(processes, 0.0, held={1})
    assert bool(saving) == is_saving
