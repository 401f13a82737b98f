"""Datasets that read from a bucket: their waits overlap, their objects are cached, and the report
says what they wait for."""

import inspect
import io
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from random import uniform

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import dlprof
from dlprof.fixes import notices, overlap, parse_fixes, plan
from dlprof.fixes.cache import checks, choosing, remote
from dlprof.fixes.fixed_loader import make_fixed_loader
from dlprof.fixes.overlap import threads
from dlprof.fixes.state.fingerprint import PipelineWalker
from dlprof.storage import store
from dlprof.trial.switching.survey import survey

import s3
import support
import traps
from support import profile

PERSISTENT = {"num_workers": 1, "persistent_workers": True}
_buckets = itertools.count()


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("DLPROF_SAMPLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(notices, "_said", set())
    monkeypatch.setattr(overlap, "_waits", lambda _: True)
    monkeypatch.setattr(remote, "PATIENCE_S", 60)
    monkeypatch.setattr(checks.SpotChecks, "is_due", lambda *_: False)
    for name, value in {"CHEAP_S": 0, "WORTH_THE_DISK": 0}.items():
        monkeypatch.setattr(choosing, name, value)


def epoch(dataset, *fixes):
    torch.manual_seed(0)
    loader = DataLoader(dataset, 4, num_workers=1)
    return torch.cat(list(make_fixed_loader(loader, parse_fixes(list(fixes))) if fixes else loader))


def suggestion(dataset, name):
    found = survey(DataLoader(dataset, 4, num_workers=1), profile())["candidates"]
    return next(each for each in found if name in str(each["fix"]))


class Waiting(Dataset):
    """Later samples wait less, so their threads would draw first."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.01 * (3 - index % 4))
        return torch.tensor([index, *self.draws()])

    def draws(self):
        noise = torch.empty(1).uniform_().item()
        return [random.gauss(0, 1), np.random.rand(), torch.rand(()).item(), noise][::-1]


FIRST_DRAWS = {
    "python": lambda: random.choice(range(99)),
    "numpy": lambda: np.random.randn(),
    "torch": lambda: torch.randn(()).item(),
}


@pytest.mark.parametrize("library", FIRST_DRAWS)
def test_overlapped_samples_get_the_draws_that_they_had(library):
    class Drawing(Waiting):
        def draws(self):
            return [FIRST_DRAWS[library](), *super().draws()]

    assert epoch(Drawing(), "overlap").equal(epoch(Drawing()))


def test_the_waits_really_overlap():
    class Meeting(Waiting):
        def __getitem__(self, index):
            if index >= 4:  # it passes only if a batch's four samples are under way at once
                time.meeting.wait(60)
            return torch.tensor(index)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "meeting", threading.Barrier(4), raising=False)
        assert epoch(Meeting(), "overlap").tolist() == list(range(12))


@pytest.mark.slow
def test_the_first_error_in_a_batch_is_the_one_that_is_raised():
    class Failing(Waiting):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            if index in (5, 6):
                raise KeyError(f"sample {index}")
            return sample

    with pytest.raises(KeyError, match="sample 5"):
        epoch(Failing(), "overlap")


class Seeking(Waiting):
    file = None

    def __init__(self, path):
        self.path = path

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb", buffering=0)  # noqa: SIM115
        self.file.seek(index)
        time.sleep(0.002)
        return torch.tensor(self.file.read(1)[0])


class Scratching(Waiting):
    def __getitem__(self, index):
        self.latest = index
        time.sleep(0.002)
        return torch.tensor(self.latest)


class Downloading(Seeking):
    def __getitem__(self, index):
        self.path.write_text(str(index))
        time.sleep(0.002)
        return torch.tensor(int(self.path.read_text()))


class RarelyDownloading(Seeking):
    def __getitem__(self, index):
        if index < 8:
            return torch.tensor(index)
        with open(self.path, "w") as file:
            print(index, file=file)
        time.sleep(0.002)
        return torch.tensor(int(self.path.read_text()))


def test_threads_take_turns_when_a_rare_sample_writes(tmp_path, capfd):
    assert epoch(RarelyDownloading(tmp_path / "scratch"), "overlap").tolist() == list(range(12))
    assert "without overlap: it writes files" in capfd.readouterr().err


class Alarmed(Waiting):
    def __getitem__(self, index):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return torch.tensor(index)


@pytest.mark.slow
def test_a_sample_that_tires_of_waiting_is_made_in_its_turn(monkeypatch):
    monkeypatch.setattr(threads, "PATIENCE_S", 0)
    assert epoch(Waiting(), "overlap").equal(epoch(Waiting()))


class Importing(Waiting):
    native = random.random

    def draws(self):
        return [self.native()]


@pytest.mark.slow
def test_overlap_is_refused_where_threads_would_meet(tmp_path, capfd):
    (path := tmp_path / "bytes").write_bytes(bytes(range(12)))
    for dataset, reason in (
        (Seeking(path), "an open file"),
        (Scratching(), "latest changes"),
        (Downloading(tmp_path / "scratch"), "writes files"),
        (Alarmed(), "uses signals"),
    ):
        assert reason in suggestion(dataset, "overlap")["refusal"]
        assert epoch(dataset, "overlap").tolist() == list(range(12))  # even if it is forced
        assert reason in capfd.readouterr().err
    assert "cannot be kept in order" in suggestion(Importing(), "overlap")["refusal"]
    assert not suggestion(Waiting(), "overlap")["refusal"]


@pytest.fixture
def bucket(s3_client_env, pictures):
    name = f"reads-{os.getpid()}-{next(_buckets)}"
    for number, file in enumerate(sorted(pictures.rglob("*.jpg"))[:8]):
        (folder := s3_client_env.folder / name / str(number % 2)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(file.read_bytes())
    return name


class Bucket(Dataset):
    def __init__(self, bucket, library, is_dimming=False):
        pytest.importorskip(library)
        self.bucket, self.library, self.is_dimming, self.client = bucket, library, is_dimming, None
        self.transform = transforms.Compose(
            [transforms.Resize((20, 20)), transforms.RandomCrop(16), transforms.ToTensor()]
        )

    def __len__(self):
        return 8

    def __getitem__(self, index):
        data = getattr(self, f"with_{self.library}")(f"{index % 2}/{index}.jpg")
        image = self.transform(Image.open(io.BytesIO(data)))
        return image * uniform(0, 1) if self.is_dimming else image

    def with_boto3(self, key):
        import boto3

        self.client = self.client or boto3.client("s3")
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def with_obstore(self, key):
        from obstore.store import S3Store

        self.client = self.client or S3Store(self.bucket, client_options={"allow_http": True})
        return bytes(self.client.get(key).bytes())

    def with_s3fs(self, key):
        import s3fs

        self.client = self.client or s3fs.S3FileSystem(skip_instance_cache=True)
        with self.client.open(f"{self.bucket}/{key}") as file:
            return file.read()


def end_workers(*loaders):
    for each in loaders:
        each._iterator._shutdown_workers()


CACHES = {"samples": {"cache": {"steps": [1]}}, "downloads": {"cache": {"keeps": "downloads"}}}


@pytest.mark.slow
@pytest.mark.parametrize("keeps", CACHES)
@pytest.mark.parametrize("library", ["boto3", "obstore", "s3fs"])
def test_objects_are_cached_until_their_etags_change(
    library, keeps, bucket, s3_server, tmp_path, request, monkeypatch
):
    import boto3

    monkeypatch.setattr("dlprof.fixes.guards.iterator.FIRST_AUDIT", 10**9)  # it would fetch too
    dataset = Bucket(bucket, library, is_dimming=keeps == "downloads")
    loader = DataLoader(dataset, 4, **PERSISTENT)
    entry = plan.PlanEntry(
        "loader", parse_fixes(["overlap", CACHES[keeps]]), PipelineWalker(loader).fingerprint()
    )
    (file := tmp_path / plan.FILE).write_text(plan.as_text([entry], ""))
    plain = DataLoader(Bucket(bucket, library, dataset.is_dimming), 4, **PERSISTENT)
    dlprof.apply(loader, file)
    request.addfinalizer(lambda: end_workers(plain, loader))

    def requests_of_an_epoch():
        torch.manual_seed(0)
        expected = torch.cat(list(plain))
        torch.manual_seed(0)
        before = s3_server.requests
        assert torch.cat(list(loader)).equal(expected)
        return s3_server.requests - before

    each = 2 if library == "s3fs" else 1  # it asks for an object's size first
    assert requests_of_an_epoch() >= 8
    usual = 2 + (each if keeps == "samples" else 0)  # two listings, and a sample to find the client
    assert requests_of_an_epoch() == usual
    other = (s3_server.folder / bucket / "0" / "0.jpg").read_bytes()
    boto3.client("s3").put_object(Bucket=bucket, Key="1/5.jpg", Body=other)
    assert requests_of_an_epoch() == usual + each * (2 if keeps == "samples" else 1)  # and a check


@pytest.mark.slow
def test_the_download_is_kept_where_nothing_later_can_be(bucket):
    found = suggestion(Bucket(bucket, "boto3", is_dimming=True), "cache")
    assert found["fix"] == CACHES["downloads"] and not found["refusal"]


class Checking(Bucket):
    def with_boto3(self, key):
        import boto3

        self.client = self.client or boto3.client("s3")
        answer = self.client.get_object(Bucket=self.bucket, Key=key)
        about, data = answer["ResponseMetadata"], answer["Body"].read()
        assert about["HTTPStatusCode"] == 200
        assert about["HTTPHeaders"]["content-length"] == str(len(data))
        return data


@pytest.mark.slow
def test_a_cached_answer_has_the_status_and_headers_of_a_real_one(bucket):
    dataset = Checking(bucket, "boto3")
    assert epoch(dataset, CACHES["downloads"]).equal(epoch(dataset, CACHES["downloads"]))
    assert any(store.samples_folder().glob("*/*/??/*"))


class Unhooked(Bucket):
    def with_obstore(self, key):
        import obstore
        from obstore.store import S3Store

        self.client = self.client or S3Store(self.bucket, client_options={"allow_http": True})
        if self.get:
            return bytes(self.get(self.client, key).bytes())
        return bytes(obstore.open_reader(self.client, key).read())


@pytest.mark.slow
@pytest.mark.parametrize("is_by_name", [False, True])
def test_what_obstore_fetches_unseen_is_never_kept(is_by_name, bucket, s3_server):
    import boto3
    from obstore import get

    dataset = Unhooked(bucket, "obstore")
    dataset.get = inspect.unwrap(get) if is_by_name else None
    assert suggestion(dataset, "cache")["refusal"]
    before = epoch(dataset, CACHES["samples"])
    other = (s3_server.folder / bucket / "0" / "0.jpg").read_bytes()
    boto3.client("s3").put_object(Bucket=bucket, Key="1/5.jpg", Body=other)
    after = epoch(dataset, CACHES["samples"])
    assert after.equal(epoch(dataset)) and not after.equal(before)


class OverHttp(Waiting):
    def __init__(self, url):
        self.url = url

    def __getitem__(self, index):
        try:
            urllib.request.urlopen(self.url)
        except urllib.error.HTTPError as error:
            return torch.tensor(error.code)


@pytest.mark.slow
def test_plain_http_is_overlapped_and_not_cached(s3_server):
    dataset = OverHttp(s3_server.endpoint)
    assert "ETags" in suggestion(dataset, "cache")["refusal"]
    assert not suggestion(dataset, "overlap")["refusal"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ["boto3", "obstore"])
def test_a_watched_script_has_its_requests_counted(library, s3_client_env, pictures):
    data = next(pictures.rglob("*.jpg")).read_bytes()
    for number in range(256):
        (folder := s3_client_env.folder / f"of-{library}" / str(number % 8)).mkdir(
            0o700, True, True
        )
        (folder / f"{number}.jpg").write_bytes(data)
    script = Path(traps.__file__).with_name("ordinary") / "from_a_bucket.py"
    flags = f"s3://of-{library}", f"--library={library}", "--samples=256", "--epochs=2"
    out = s3_client_env.folder.parent / f"out-{library}"
    command = [sys.executable, "-m", "dlprof", "watch", "--full", "--out", out, script, *flags]
    subprocess.run(command, check=True, capture_output=True)
    (effort,) = support.records(out, "effort")
    assert (effort["requests"], effort["fetched_bytes"]) == (1, len(data)) and effort["latency_s"]
    assert s3.SECRET not in (out / "stats.jsonl").read_text()
