"""A real S3 server on loopback, behind a proxy that adds delay and faults.

    with s3.serving(folder, delay_s=0.03) as server:
        os.environ.update(server.variables)
        ...  # folder/photos/1.jpg is s3://photos/1.jpg

The server remembers what a folder holds, so that it hashes each file once. It sees a new bucket,
and what is written through S3. After changing a bucket's files on disk, call `refresh()`.
"""

import contextlib
import ctypes
import fcntl
import http.client
import mmap
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

HOST = "127.0.0.1"
KEY, SECRET = "MADEUPKEYID0123456789", "made-up-secret-0123456789abcdef"
MISSING = "rclone, whose `serve s3` is the test server, is not installed; .ci/run installs it"
# Clients wait for an answer before they ask again, so a request always starts a read.
REQUEST_LINE = re.compile(rb"[A-Z]+ /\S* HTTP/1\.[01]\r\n")
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
# rclone sends a range with the status of a whole object, which obstore rightly refuses.
RANGE_HEADER = re.compile(rb"\r\nrange: ", re.IGNORECASE)
WHOLE, PARTIAL = b"HTTP/1.1 200", b"HTTP/1.1 206"
CHUNK_BYTES, PIPE_BYTES = 1 << 16, 1 << 20


def rclone():
    """The path of an rclone that can serve S3, or None."""
    in_venv = Path(__file__).resolve().parents[2] / ".venv" / "bin" / "rclone"
    for program in filter(None, [shutil.which("rclone"), shutil.which(in_venv)]):
        usage = subprocess.run([program, "serve", "s3", "--help"], capture_output=True).stdout
        if b"--auth-key" in usage:  # releases before 1.65 cannot
            return program
    return None


class Counters(ctypes.Structure):
    """Shared with the proxy's process, through a file."""

    _fields_ = [
        (name, ctypes.c_int64) for name in ("requests", "to_spare", "to_throttle", "to_drop")
    ]

    @classmethod
    def mapped(cls, path):
        with open(path, "r+b") as file:
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))


class Server:
    def __init__(self, folder, port, control_port, counters):
        self.folder = folder
        self.endpoint = f"http://{HOST}:{port}"
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
            "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self._control_port = control_port
        self._counters = counters

    @property
    def requests(self):
        return self._counters.requests

    def throttle(self, requests, after=0):
        """Answer that many requests with 503 SlowDown, once `after` others have passed."""
        self._counters.to_spare, self._counters.to_throttle = after, requests

    def drop(self, requests=1, after=0):
        """Hang up halfway through the body of that many GETs, once `after` requests have passed."""
        self._counters.to_spare, self._counters.to_drop = after, requests

    def clear_faults(self):
        self._counters.to_spare = self._counters.to_throttle = self._counters.to_drop = 0

    def refresh(self):
        """Show what has changed on disk."""
        _forget_folders(self._control_port)


@contextlib.contextmanager
def serving(folder, delay_s=0.0):
    """Serve `folder`, whose sub-folders are the buckets. Each request waits `delay_s` first."""
    program = rclone()
    if program is None:
        raise RuntimeError(MISSING)
    folder = Path(folder).resolve()
    with tempfile.TemporaryDirectory(prefix="s3-") as scratch:
        counters = Path(scratch, "counters")
        counters.write_bytes(bytes(ctypes.sizeof(Counters)))
        command = [sys.executable, "-I", __file__, program, folder, scratch, str(delay_s)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
            try:
                ports = [int(port) for port in proxy.stdout.readline().split()]
                if not ports:
                    log = Path(scratch, "log").read_text()
                    raise RuntimeError(f"rclone did not start:\n{log}")
                yield Server(folder, *ports, Counters.mapped(counters))
            finally:
                proxy.terminate()


def _forget_folders(control_port):
    with contextlib.closing(http.client.HTTPConnection(HOST, control_port)) as connection:
        connection.request("POST", "/vfs/forget")
        connection.getresponse().read()


class Proxy:
    def __init__(self, folder, port, control_port, counters, delay_s):
        self.folder, self.port, self.control_port = folder, port, control_port
        self.counters, self.delay_s = counters, delay_s
        self.buckets = os.listdir(folder)
        self.lock = threading.Lock()

    def accept(self, listener):
        while True:
            _in_thread(self.pass_requests, listener.accept()[0])

    def pass_requests(self, client):
        server = socket.create_connection((HOST, self.port))
        with client, server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            awaits_range = threading.Event()
            answers = _in_thread(_pass_answers, server, client, awaits_range)
            with contextlib.suppress(OSError):
                while data := client.recv(CHUNK_BYTES):
                    if REQUEST_LINE.match(data):
                        if fault := self.admit(data):
                            fault(client, data)
                            break
                        if RANGE_HEADER.search(data):
                            awaits_range.set()
                    server.sendall(data)
            _hang_up(client, server)
            answers.join()

    def admit(self, request):
        """Count and delay a request. Returns the fault that answers it, if one is due."""
        counters, fault = self.counters, None
        with self.lock:
            counters.requests += 1
            if (buckets := os.listdir(self.folder)) != self.buckets:
                self.buckets = buckets
                _forget_folders(self.control_port)
            if counters.to_spare:
                counters.to_spare -= 1
            elif counters.to_throttle:
                counters.to_throttle -= 1
                fault = self.slow_down
            elif counters.to_drop and request.startswith(b"GET "):
                counters.to_drop -= 1
                fault = self.answer_half
        time.sleep(self.delay_s)
        return fault

    def slow_down(self, client, request):
        head = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        body = b"" if request.startswith(b"HEAD ") else SLOW_DOWN
        client.sendall(head % len(SLOW_DOWN) + body)

    def answer_half(self, client, request):
        with socket.create_connection((HOST, self.port)) as server:
            server.sendall(request.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
            head, gap, body = server.makefile("rb").read().partition(b"\r\n\r\n")
        if RANGE_HEADER.search(request):
            head = head.replace(WHOLE, PARTIAL, 1)
        client.sendall(head + gap + body[: len(body) // 2])


def _pass_answers(server, client, awaits_range):
    """Through a pipe, so that the kernel moves the bytes and nothing copies them."""
    outlet, inlet = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with contextlib.suppress(OSError):
        while waiting := os.splice(server.fileno(), inlet, PIPE_BYTES):
            if awaits_range.is_set():
                awaits_range.clear()
                status = os.read(outlet, len(WHOLE))
                client.sendall(PARTIAL if status == WHOLE else status)
                waiting -= len(status)
            while waiting:
                waiting -= os.splice(outlet, client.fileno(), waiting)
    _hang_up(client, server)
    os.close(outlet)
    os.close(inlet)


def _hang_up(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _announced_port(server, log, announcement):
    while server.poll() is None:
        if found := re.search(rf"{announcement} on \W*http://{HOST}:(\d+)/", log.read_text()):
            return int(found[1])
        time.sleep(0.01)
    sys.exit(1)


def _serve_until_ended(program, folder, scratch, delay_s):
    parent, log = os.getppid(), Path(scratch, "log")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    command = [program, "serve", "s3", folder, f"--addr={HOST}:0", f"--auth-key={KEY},{SECRET}"]
    command += ["--rc", f"--rc-addr={HOST}:0", f"--config={os.devnull}", f"--cache-dir={scratch}"]
    command += ["--dir-cache-time=1000h", "--poll-interval=0"]
    # Or a range would be read far beyond its end, and only after a wait for those before it.
    command += ["--buffer-size=0", "--vfs-read-wait=0"]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        control_port = _announced_port(server, log, "remote control")
        port = _announced_port(server, log, "s3 server")
        counters = Counters.mapped(Path(scratch, "counters"))
        listener = socket.create_server((HOST, 0), backlog=1024)
        _in_thread(Proxy(folder, port, control_port, counters, float(delay_s)).accept, listener)
        print(listener.getsockname()[1], control_port, flush=True)
        while os.getppid() == parent and server.poll() is None:
            time.sleep(0.5)
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    _serve_until_ended(*sys.argv[1:])
