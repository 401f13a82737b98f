import lzma
import multiprocessing
import os
import signal
import socket
import sys

import pytest
from hypothesis import settings
from PIL import Image

from dlprof.cli.main import VERBS
from dlprof.cli.main import run as run_in_process
from dlprof.datasets.sample_data import synthetic_photo
from dlprof.supervisor.processes import launch

import s3
import support
import warm

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
if not os.environ.get("DLPROF_TEST_GPU"):  # or two ranks would each want one of a machine's GPUs
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if sys.version_info >= (3, 14):  # many tests' datasets are closures, which only a fork can take
    multiprocessing.set_start_method("fork")
# A shell's background job and nohup ignore these, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Of a table's slow cases, all but the first are exhaustive. The files with the longest tests
    start first, so that no core is idle at the end."""
    begun = set()
    for item in items:
        if item.get_closest_marker("table") and item.get_closest_marker("slow"):
            if item.function in begun:
                item.add_marker("exhaustive")
            begun.add(item.function)
    long = {item.path for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: item.path not in long)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Shared by the processes of one parallel run, which so generate the sample data once."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["DLPROF_CACHE"] = str(shared / "cache")


@pytest.fixture(scope="session", autouse=True)
def warm_trials(private_cache):
    with warm.server(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "start_in_session", warm.start_warm)
        yield


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Twelve JPEGs in two classes, under a name that Hydra's grammar refuses."""
    root = tmp_path_factory.mktemp("data") / "fotos (é, 2)"
    for number in range(12):
        folder = root / ("cats", "dogs")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        size = (320, 280) if number % 3 else (270, 400)
        Image.fromarray(synthetic_photo(*size, seed=number)).save(folder / f"{number:02}.jpg")
    return root


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """A real sweep on sample data, shared by the tests that only read it."""
    out = tmp_path_factory.mktemp("sweep") / "out"
    keys = ["loader.num_workers=0,1", "-m", "mp_context=fork,spawn", "loader.batch_size=8"]
    return support.run(out, *keys, "loader.persistent_workers=true", *support.QUICK)


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Real runs that scripts/store_run.py kept, unpacked."""
    root = tmp_path_factory.mktemp("stored")
    for packed in support.STORED.rglob("*.jsonl.xz"):
        folder = root / str(packed.relative_to(support.STORED)).removesuffix(".jsonl.xz")
        folder.mkdir(parents=True)
        (folder / "stats.jsonl").write_bytes(lzma.decompress(packed.read_bytes()))
    return root


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """A real S3 server. Each sub-folder of its `folder` is a bucket."""
    if s3.rclone() is None:
        pytest.skip(s3.MISSING)
    with s3.serving(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_client_env(s3_server, monkeypatch):
    """The server, with this test's environment pointing at it, and at nothing of the user's."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    yield s3_server
    s3_server.clear_faults()


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    """The command in this process, which spares starting Python. Trials are still processes."""
    monkeypatch.chdir(support.TESTS)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def call(*arguments, out=tmp_path / "out", is_full=True):
        is_verb = arguments and arguments[0] in VERBS
        if arguments[:1] in (("report",), ("rerun",)) and is_full:
            arguments += ("--full",)
        code = run_in_process(list(arguments) if is_verb else support.command(out, *arguments)[3:])
        return support.Finished(code, *capsys.readouterr(), out)

    return call


@pytest.fixture
def port():
    """Bound, so that it is given to nobody else, but not listening, so that torchrun may."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
