"""Data behind URLs, against a real S3 server."""

import itertools
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import dlprof
from dlprof.datasets.image_folder import ImageFolder
from dlprof.errors import ConfigError, DataError
from dlprof.storage import remote_stores
from dlprof.storage.locations import parse_location
from dlprof.storage.remote import RemotePath
from dlprof.tensorfiles import parallel

import s3
import support
import videos

boto3 = pytest.importorskip("boto3")
obstore = pytest.importorskip("obstore")

_numbers = itertools.count()


class Bucket:
    def __init__(self, server):
        self.name = f"remote-{next(_numbers)}"
        self.url, self.folder = f"s3://{self.name}", server.folder / self.name
        self.folder.mkdir()


@pytest.fixture
def server(s3_client_env, monkeypatch):
    monkeypatch.setattr(remote_stores, "FIRST_BACKOFF", timedelta(milliseconds=1))
    monkeypatch.setattr(remote_stores, "LONGEST_BACKOFF", timedelta(milliseconds=5))
    return s3_client_env


@pytest.fixture
def bucket(server):
    return Bucket(server)


@pytest.fixture
def photos(bucket, images):
    shutil.copytree(images, bucket.folder / images.name)
    return f"{bucket.url}/{images.name}"


@pytest.fixture
def blob(bucket):
    (bucket.folder / "blob").write_bytes(content := os.urandom(100_000))
    return RemotePath(f"{bucket.url}/blob"), content


@pytest.fixture
def weights(bucket):
    """Large enough for several ranges."""
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "large": torch.rand(1500, 1000),
        "half": torch.rand(7, 5).bfloat16(),
        "empty": torch.empty(0, 2),
    }
    save_file(tensors, bucket.folder / "model.safetensors")
    return f"{bucket.url}/model.safetensors", tensors


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected.keys() - {"file_name"}:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found, expected)
    else:
        assert np.array_equal(found, expected)


def refusal(call, kind=DataError):
    """The message, which is one line, and whose traceback holds no credential."""
    with pytest.raises(kind) as caught:
        call()
    whole = "".join(traceback.format_exception(caught.value))
    assert s3.KEY not in whole and s3.SECRET not in whole and "<Error>" not in whole
    assert "\n" not in str(caught.value)
    return str(caught.value)


# Datasets


def test_an_image_folder_is_the_same_as_on_disk(bucket, photos, images):
    copy = bucket.folder / images.name
    for name in ("cats/a #1 100%+?.JPG", "cats-2/b.jpg", "dogs/.hidden.jpg", "__MACOSX/c.jpg"):
        (copy / name).parent.mkdir(exist_ok=True)
        shutil.copy(images / "cats/00.jpg", copy / name)
    shutil.copytree(copy / "cats", f"{copy}-beside")
    local, remote = (support.build_dataset(root=root) for root in (copy, f"{photos}/"))
    assert remote.classes == local.classes == ["cats", "cats-2", "dogs"]
    assert_same(list(remote), list(local))


def test_each_sample_is_one_request_and_changes_nothing(server, photos):
    dataset = support.build_dataset(root=photos)
    pickled, before = pickle.dumps(dataset), server.requests
    with ThreadPoolExecutor(4) as threads:
        samples = list(threads.map(dataset.__getitem__, [0, 1, 2, 3] * 2))
    assert server.requests - before == 8
    assert_same(samples[:4], samples[4:])
    assert pickle.dumps(dataset) == pickled
    assert s3.SECRET.encode() not in pickled


@pytest.mark.exhaustive
def test_spawned_workers_read_after_their_parent_has(photos):
    dataset = support.build_dataset(root=photos)
    expected = list(DataLoader(dataset, 4))
    loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context="spawn", timeout=200)
    assert_same(list(loader), expected)


def test_a_fork_that_would_hang_says_what_to_do(photos):
    loader = DataLoader(support.build_dataset(root=photos), num_workers=1, timeout=200)
    with pytest.raises(ConfigError, match="spawn or forkserver"):
        next(iter(loader))


def test_forked_workers_read_a_dataset_that_was_built_from_a_listing(photos, cli):
    done = cli(f"dataset.root={photos}", "loader.num_workers=2", "mp_context=fork", *support.QUICK)
    assert done.code == 0, done.stderr
    assert done.one("summary")["samples_per_s"]


def test_a_video_folder_is_the_same_as_on_disk(server, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    videos.write_numbered(bucket.folder / "walk/a.mp4")
    (bucket.folder / "walk/b.mp4").write_bytes(b"no video")
    keys = "dataset=video_folder", "dataset.resolution=32", "dataset.reader_cache=1"
    local, remote = (support.build_dataset(*keys, root=r) for r in (bucket.folder, bucket.url))
    before = server.requests
    assert_same([remote[0], remote[0]], [local[0], local[0]])
    assert server.requests - before == 1  # the second read found its reader open
    assert f"{bucket.url}/walk/b.mp4 is damaged" in refusal(lambda: remote[1])
    assert not list(tmp_path.glob("dlprof-*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["coco", "multiview", "multicam"])
def test_the_other_datasets_are_the_same_as_on_disk(bucket, name):
    keys, folder = [f"dataset={name}"], bucket.folder / "data"
    if name == "multicam":
        videos.write_taco(folder)
        keys += ["dataset.masks=true", "dataset.context_views=2", "dataset.target_views=1"]
    else:
        target = type(support.build_dataset(*keys))
        shutil.copytree(target.prepare({"root": None}), folder)
    samples = []
    for root in (folder, f"{bucket.url}/data"):
        dataset = pickle.loads(pickle.dumps(support.build_dataset(*keys, root=root)))
        torch.manual_seed(0)
        samples.append([len(dataset), dataset[0], dataset[len(dataset) - 1]])
    assert_same(*samples)


def test_a_listing_of_several_pages_survives_faults(server, bucket):
    names = [f"{number:04}.jpg" for number in range(2100)]
    for name in names:
        (bucket.folder / name).touch()
    expected = [f"{bucket.url}/{name}" for name in names]
    for inject, extra in ((server.clear_faults, 0), (lambda: server.throttle(2, after=1), 2)):
        inject()
        before = server.requests
        assert list(RemotePath(bucket.url).urls_below()) == expected
        assert server.requests - before == 3 + extra
    server.drop(after=1)
    assert list(RemotePath(bucket.url).urls_below()) == expected


# Faults and mistakes


def test_throttling_and_a_dropped_connection_are_retried(server, blob):
    path, content = blob
    for inject in (server.throttle, server.drop):
        inject(2)
        before = server.requests
        assert path.read_bytes() == content
        assert server.requests - before == 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("throttle", "throttles after every retry (503 SlowDown)"), ("drop", "connection dropped")],
)
def test_retries_run_out(server, blob, fault, cause):
    getattr(server, fault)(1000)
    message = refusal(blob[0].read_bytes)
    assert blob[0].url in message and cause in message


def test_a_server_that_is_down(server, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind((s3.HOST, 0))
        address = f"{s3.HOST}:{unheard.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        assert f"{address} gave no answer" in refusal(RemotePath("s3://down/a").read_bytes)


@pytest.mark.parametrize(
    ("root", "cause"),
    [
        ("s3://no-such-bucket/a", "there is no such bucket"),
        ("{}/absent", "there is nothing under"),
        ("{}/blob", "is a file"),
        ("{}", "no images under"),
        ("s4://bucket/a", "no URL that dlprof reads"),
        ("s3://", "no URL that dlprof reads"),
    ],
)
def test_a_wrong_root(bucket, blob, root, cause):
    root = root.format(bucket.url)
    message = refusal(lambda: ImageFolder.check({"root": root}), ConfigError)
    assert root in message and cause in message


def test_an_object_that_has_gone(server, bucket, photos):
    dataset = support.build_dataset(root=photos)
    url = dataset.samples[0][0]
    boto3.client("s3").delete_object(Bucket=bucket.name, Key=url.removeprefix(f"{bucket.url}/"))
    assert f"{url}: there is no such object" in refusal(lambda: dataset[0])


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", None])
def test_denied_access(blob, monkeypatch, variable):
    if variable:
        monkeypatch.setenv(variable, "WRONG")
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for call in (blob[0].read_bytes, lambda: list(blob[0].parent.urls_below())):
        message = refusal(call)
        assert "AWS_ACCESS_KEY_ID" in message and "WRONG" not in message
        assert ("access was denied" if variable else "no credentials were found") in message


def test_a_corrected_variable_is_used_at_once(blob, monkeypatch):
    with monkeypatch.context() as wrong:
        wrong.setenv("AWS_SKIP_SIGNATURE", "true")
        assert "Cannot read" in refusal(blob[0].read_bytes)
    assert blob[0].read_bytes() == blob[1]


def test_a_word_in_a_key_is_not_taken_for_the_cause():
    error = OSError("GET http://host/redirects.csv - status code: 403 Forbidden")
    assert "access was denied" in str(remote_stores.explain_error("s3://b/redirects.csv", error))


def test_an_answer_is_never_quoted():
    answer = f"<Code>AccessDenied</Code><AWSAccessKeyId>{s3.KEY}</AWSAccessKeyId>"
    error = OSError(f"GET http://host/a?sig=SIGNED - status code: 403 Forbidden: {answer}")
    message = str(remote_stores.explain_error("s3://bucket/a", error))
    assert "403 AccessDenied" in message and s3.KEY not in message and "SIGNED" not in message


@pytest.mark.parametrize(
    "url",
    ["https://host/a?X-Amz-Signature=HIDDEN", "s3://me:HID/DEN@bucket/a", "https://HIDDEN@host/a"],
)
def test_a_url_with_a_credential_is_refused(url):
    message = refusal(lambda: parse_location(url), ConfigError)
    assert "environment" in message and "HID" not in message


def test_the_extra_is_named_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "pip install obstore boto3" in refusal(
        lambda: parse_location("s3://bucket/a"), ConfigError
    )


def test_a_profile_gives_the_keys_and_the_endpoint(server, blob, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    (config := tmp_path / "config").write_text(
        f"[profile work]\nendpoint_url = {server.endpoint}\n"
        f"aws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    path, content = blob

    def check():
        assert path.read_bytes() == content

    monkeypatch.setenv("AWS_PROFILE", "work")
    check()
    monkeypatch.setenv("AWS_PROFILE", "wrok")
    assert "credentials did not load (ProfileNotFound)" in refusal(path.read_bytes)
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert remote_stores._s3_options()["endpoint"] == server.endpoint


# Checkpoints


def test_a_checkpoint_loads_in_ranges_despite_faults(server, weights):
    url, tensors = weights
    before = server.requests
    assert_same(dlprof.load_tensors(url), tensors)
    assert server.requests - before == 5  # its size, its header, and three ranges
    for inject in (server.throttle, server.drop):
        inject(2, after=2)
        assert_same(dlprof.load_tensors(url), tensors)


def test_ranges_pass_through_staging_buffers(weights):
    path = RemotePath(weights[0]).pinned()
    loaded = parallel.load_staged(path, parallel.read_header(path), torch.device("cpu"), False)
    assert_same(loaded, weights[1])


def test_shards_load_by_index_or_folder(bucket):
    tensors = {"a": torch.rand(3), "b": torch.rand(2, 2)}
    for folder in ("indexed", "loose"):
        (bucket.folder / folder).mkdir()
        for name, tensor in tensors.items():
            save_file({name: tensor}, bucket.folder / folder / f"{name}.safetensors")
    for name, shards in (("indexed/model", "ab"), ("broken", "c")):
        index = {"weight_map": {shard: f"{shard}.safetensors" for shard in shards}}
        (bucket.folder / f"{name}.index.json").write_text(json.dumps(index))
    for place in ("indexed", "indexed/model.index.json", "loose/"):
        assert_same(dlprof.load_tensors(f"{bucket.url}/{place}"), tensors)
    assert "is missing" in refusal(lambda: dlprof.load_tensors(f"{bucket.url}/broken.index.json"))


def test_a_missing_or_truncated_checkpoint(bucket, weights):
    os.truncate(bucket.folder / "model.safetensors", 5000)
    (bucket.folder / "empty.safetensors").touch()
    for name, cause in (("model", "truncated"), ("empty", "truncated"), ("no", "no such object")):
        url = f"{bucket.url}/{name}.safetensors"
        message = refusal(lambda url=url: dlprof.load_tensors(url))
        assert url in message and cause in message


def test_a_checkpoint_that_changes_after_its_header_was_read(bucket, weights, monkeypatch):
    content = (bucket.folder / "model.safetensors").read_bytes()

    def overwrite(_headers):
        other = content[:-1] + bytes([content[-1] ^ 1])
        boto3.client("s3").put_object(Bucket=bucket.name, Key="model.safetensors", Body=other)

    monkeypatch.setattr(parallel, "_require_loadable", overwrite)
    assert "changed while it was being read" in refusal(lambda: dlprof.load_tensors(weights[0]))


def test_a_checkpoint_on_a_web_server(bucket, weights):
    (bucket.folder / "model.safetensors").rename(bucket.folder / "my model.safetensors")
    command = [s3.rclone(), "serve", "http", bucket.folder, f"--addr={s3.HOST}:0"]
    with subprocess.Popen([*command, f"--config={os.devnull}"], stderr=subprocess.PIPE) as web:
        try:
            line = next(line for line in web.stderr if b"http://" in line).decode()
            origin = "http://" + line.partition("http://")[2].partition("/")[0]
            assert_same(dlprof.load_tensors(f"{origin}/my%20model.safetensors"), weights[1])
            message = refusal(lambda: ImageFolder.check({"root": origin}), ConfigError)
            assert "does not list folders" in message
        finally:
            web.kill()


# The command


def assert_no_credential(finished):
    files = [file for file in Path(finished.out).rglob("*") if file.is_file()]
    assert {"stats.jsonl", "report.html"} <= {file.name for file in files}
    written = b"".join(map(Path.read_bytes, files)).decode(errors="replace")
    for secret in (s3.KEY, s3.SECRET):
        assert secret not in written + finished.stdout + finished.stderr


@pytest.mark.slow
def test_a_run_on_remote_images(cli, photos):
    keys = "loader.num_workers=2", "loader.batch_size=4", "measure.cache=cold", *support.QUICK
    finished = cli(f"dataset.root={photos}", *keys)
    assert finished.code == 0, finished.stderr
    assert finished.one("summary")["status"] == "ok"
    assert "remote data is not in the page cache" in support.unwrapped(finished.stdout)
    assert_no_credential(finished)


@pytest.mark.slow
def test_a_run_that_is_throttled_to_its_end(cli, server, photos):
    server.throttle(10_000, after=8)
    finished = cli(f"dataset.root={photos}", "loader.num_workers=1", "loader.batch_size=4")
    assert finished.code != 0
    assert "still throttles" in finished.one("summary")["error"]
    assert_no_credential(finished)


@pytest.mark.slow
def test_tensor_load_on_a_url(cli, weights):
    finished = cli("workload=tensor_load", f"workload.path={weights[0]}", "workload.repeats=1")
    assert finished.code == 0, finished.stderr
    loads = [(e["reader"], e["fs_name"], e["cache"], e["error"]) for e in finished.records("load")]
    assert loads == [("parallel", "s3", "no", None), ("raw", "s3", "no", None)]
    notes = [note["message"] for note in finished.records("note")]
    assert "Left out, since they cannot read a URL: safetensors." in notes
    assert_no_credential(finished)
