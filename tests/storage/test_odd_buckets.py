"""What S3 allows and the test server cannot hold, from a small mock on loopback."""

import os
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from dlprof.errors import DataError
from dlprof.storage import remote_stores
from dlprof.storage.remote import RemotePath

import s3

pytest.importorskip("boto3")
pytest.importorskip("obstore")
MODIFIED = "2024-01-01T00:00:00.000Z"


class Bucket(BaseHTTPRequestHandler):
    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        if url.query:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            listed = "".join(
                f"<Contents><Key>{key}</Key><Size>{len(objects[key])}</Size><ETag>e</ETag>"
                f"<LastModified>{MODIFIED}</LastModified></Contents>"
                for key in sorted(objects)
                if key.startswith(prefix)
            )
            body = f"<ListBucketResult>{listed}</ListBucketResult>".encode()
        else:
            body = objects[url.path.split("/", 2)[2]]
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.send_header("ETag", "e")
        self.end_headers()
        for at in range(len(body)) if self.server.pause_s else ():
            self.wfile.write(body[at : at + 1])
            time.sleep(self.server.pause_s)
        self.wfile.write(b"" if self.server.pause_s else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serving(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(remote_stores, "RETRIES", 0)

    @contextmanager
    def serve(objects, pause_s=0, tls=None):
        with ThreadingHTTPServer((s3.HOST, 0), Bucket) as server:
            server.objects, server.pause_s = objects, pause_s
            variables = s3.Server(None, server.server_port, None, None).variables
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
                variables["AWS_ENDPOINT_URL"] = f"https://{s3.HOST}:{server.server_port}"
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            yield variables["AWS_ENDPOINT_URL"]
            server.shutdown()

    return serve


def keys_below(url):
    return [each.removeprefix(f"{url}/") for each in RemotePath(url).urls_below()]


def test_the_markers_of_folders_are_no_files(serving):
    markers = dict.fromkeys(["d/", "d/cats/", "d/empty/", "d/v1.jpg/"], b"")
    with serving(markers | {"d/cats/1.jpg": b"1", "d/v1.jpg/2.jpg": b"2", "d/void.jpg": b""}):
        assert keys_below("s3://b/d") == ["cats/1.jpg", "v1.jpg/2.jpg", "void.jpg"]


def test_a_key_with_two_slashes_is_left_out_and_told_of(serving):
    with serving({"d/1.jpg": b"1", "d/a//2.jpg": b"2", "d/b/": b"", "d/b/3.jpg": b"3"}):
        with pytest.warns(UserWarning, match="leaves out 1 of .* 'd/a//2.jpg'"):
            assert keys_below("s3://b/d") == ["1.jpg", "b/3.jpg"]
        with pytest.warns(UserWarning, match="leaves out"):
            assert RemotePath("s3://b/d/1.jpg") in RemotePath("s3://b/d").iterdir()


def test_a_profiles_services_give_the_endpoint_even_beside_keys_in_variables(
    serving, monkeypatch, tmp_path
):
    with serving({}) as endpoint:
        config = f"[default]\nservices = own\n[services own]\ns3 =\n  endpoint_url = {endpoint}\n"
        (tmp_path / "config").write_text(config)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        assert remote_stores._s3_options()["endpoint"] == endpoint


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_private_authority_is_trusted_once_it_is_named(serving, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={s3.HOST} -days 1"
    request += f" -addext subjectAltName=IP:{s3.HOST} -addext basicConstraints=CA:FALSE"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with serving({"a.bin": b"data"}, tls=tls):
        with pytest.raises(DataError):
            RemotePath("s3://b/a.bin").read_bytes()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        assert RemotePath("s3://b/a.bin").read_bytes() == b"data"
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "gone.pem"))
        with pytest.raises(DataError, match="Correct AWS_CA_BUNDLE"):
            RemotePath("s3://b/a.bin").read_bytes()


@pytest.mark.exhaustive
def test_a_download_may_outlast_the_silence_that_ends_one(serving):
    seconds = remote_stores.SILENCE / timedelta(seconds=1)
    with serving({"a.bin": b"x" * 32}, pause_s=seconds / 30):
        assert RemotePath("s3://b/a.bin").read_bytes() == b"x" * 32
