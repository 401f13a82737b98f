"""Jobs are suspended by Ctrl-Z, by schedulers and by closing a laptop."""

import time

import psutil
import pytest

from stalled import frozen
from support import finish, has_record, start, strays, unwrapped, wait_for


@pytest.mark.slow
def test_a_suspended_run_is_no_hang_and_says_that_it_paused(tmp_path, stored, cli):
    slow = ["dataset=synthetic", "dataset.sleep_time=0.5", "dataset.length=8", "measure.epochs=1"]
    loader = ["loader.num_workers=1", "loader.batch_size=1"]
    process = start(tmp_path, *slow, *loader, "measure.stall_seconds=4")
    wait_for(lambda: has_record(tmp_path, "window"))
    time.sleep(1.2)  # past the opening batches, which are allowed longer
    with frozen(psutil.Process(process.pid)):
        time.sleep(6)
    done = finish(process, tmp_path)
    assert (done.one("summary")["status"], done.one("summary")["samples"]) == ("ok", 8)
    assert "when a job is suspended" in unwrapped(done.stdout)
    assert not strays(tmp_path)
    paused, plain = str(done.out), str(stored / "schema1/run")
    assert "A run was suspended" in unwrapped(cli("compare", plain, paused).stdout)
    assert "A run was suspended" not in unwrapped(cli("compare", plain, plain).stdout)
