"""What a block serves, in this process."""

import os

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from dlprof.system import pagecache
from dlprof.trial.switching import tasks
from dlprof.trial.switching.blocks import Block
from dlprof.trial.switching.loaders import ScriptLoader
from dlprof.trial.switching.survey import survey

from support import Tally, profile

made = Tally()


class Files(Dataset):
    def __init__(self, folder):
        self.files = [folder / str(index) for index in range(128)]
        for index, file in enumerate(self.files):
            file.write_bytes(bytes([index]) * 4096)
            os.utime(file, (0, 0))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        made.add()
        return self.files[index].read_bytes()[0]


def question(fixes, folder, **options):
    usual = {"batches": 16, "warm_up": 2, "first_epoch": None, "step_s": 0, "is_guarded": False}
    usual |= {"may_overrun": True, "gives_way_to": None, "cached_share": None, "is_cold": False}
    usual["repeated"] = 8
    variables = {"DLPROF_SAMPLE_CACHE": str(folder / "cache")}
    asked = {"task": "time", "fixes": fixes, "patience_s": 600, "variables": variables}
    return asked | {"options": usual | options}


@pytest.fixture
def own(tmp_path, unhooked):
    loader = DataLoader(Files(tmp_path), 2, num_workers=1)
    yield ScriptLoader("loader", loader)


def served(own, asked):
    block, batches = Block(own, asked), []
    while not block.is_over:
        batches += block.next_batch().tolist()
    assert "problem" not in block.finish()
    return batches


def test_a_block_goes_on_where_the_last_one_stopped(own, tmp_path):
    asked = question([], tmp_path)
    assert served(own, asked) + served(own, asked) == list(range(64))


@pytest.mark.parametrize(("share", "misses"), [(1, range(4)), (0.5, range(16, 24))])
def test_a_later_epoch_is_served_from_the_share_that_fits(own, tmp_path, share, misses):
    asked = question(["cache"], tmp_path, cached_share=share)
    assert served(own, asked) == 2 * list(range(16))
    made.take()
    served(own, asked)
    assert made.take() in misses and "DLPROF_CACHE_LIMIT" not in os.environ


@pytest.mark.parametrize("fixes", [[], ["cache"]])
def test_data_beyond_the_memory_is_read_from_the_disk_each_time(own, tmp_path, fixes):
    for file in own.loader.dataset.files:
        if pagecache.prepare(file, is_cold=True) != 0:
            pytest.skip("this filesystem keeps its files in memory")
    served(own, question(fixes, tmp_path, cached_share=1, is_cold=True, batches=64))
    read = list(tmp_path.glob("cache/*/*/*/*")) if fixes else own.loader.dataset.files[:16]
    assert len(read) == 16 and sum(map(pagecache.cached_share, read)) <= 4  # some were read ahead


def test_a_question_leaves_the_random_generators_alone(tmp_path, unhooked):
    loader = DataLoader(Files(tmp_path), 2, shuffle=True)
    own = ScriptLoader("loader", loader)
    before = torch.get_rng_state()
    assert len(tasks.answer(own, question([], tmp_path))["value"]["rows"]) == 16
    assert torch.get_rng_state().equal(before)


class OnlyInTheMainProcess(Dataset):
    """As a dataset that uses CUDA is."""

    rows = torch.zeros(16, 2)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if get_worker_info():
            raise RuntimeError("no forks")
        return self.rows[index]


def test_a_dataset_that_cannot_be_forked_is_surveyed_where_it_is():
    found = survey(DataLoader(OnlyInTheMainProcess(), 4), profile())
    assert "no forks" in found["risk"] and not found["failures"]
