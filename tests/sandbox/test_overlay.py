"""A confined program sees what it would have seen, and the user's files stay as they were."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from dlprof.sandbox import kernel, overlay

from trees import plant, state_of

PROGRAMS = Path(__file__).with_name("programs")
ROUNDS = 60


@pytest.fixture
def folder(tmp_path):
    return plant(tmp_path / "project (é, 2)")


@pytest.fixture(params=["this kernel", "Linux 5.13"])
def any_kernel(request, monkeypatch):
    if request.param == "Linux 5.13":
        monkeypatch.setattr(kernel, "_landlock_version", lambda: 1)


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(overlay, "build_library", overlay.build_library.__wrapped__)


def assert_like_a_real_run(confined, command, folder):
    before = state_of(folder)
    trial = confined(command, folder)
    assert state_of(folder) == before
    real = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (real.returncode, trial.returncode) == (0, 0), real.stderr + trial.stdout
    assert trial.stdout.splitlines() == real.stdout.splitlines()
    assert state_of(folder) != before


def test_random_changes(confined, any_kernel, tmp_path):
    for number in range(ROUNDS):
        plant(tmp_path / str(number))
    command = [sys.executable, PROGRAMS / "operations.py", "0", str(ROUNDS)]
    assert_like_a_real_run(confined, command, tmp_path)


def test_a_shell_script(confined, any_kernel, folder):
    assert_like_a_real_run(confined, ["bash", PROGRAMS / "shell.sh"], folder)


@pytest.mark.slow
def test_writers_in_native_code(confined, folder):
    assert_like_a_real_run(confined, [sys.executable, PROGRAMS / "native.py"], folder)


def test_a_library_that_the_script_builds_is_loaded_and_finds_its_own(confined, folder):
    (folder / "inner.c").write_text("int inner;")
    (folder / "outer.c").write_text(
        '#include <dlfcn.h>\nint finds(void) { return dlopen("libinner.so", RTLD_NOW) != 0; }'
    )
    build = "cc -shared -fPIC inner.c -o a/libinner.so && cc -shared -fPIC outer.c -o a/outer.so"
    load = "import ctypes; print(ctypes.CDLL('a/outer.so').finds())"
    line = f"{build} -ldl -Wl,-rpath,'$ORIGIN' && {sys.executable} -c \"{load}\""
    assert confined(["sh", "-c", line], folder).stdout == "1\n"


def test_a_socket_in_the_users_folder_can_be_reached(confined, folder):
    program = """if True:
        import socket
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind("a/socket")
        server.listen()
        client.connect("a/socket")
        client.send(b"hello")
        print(server.accept()[0].recv(5).decode())"""
    assert_like_a_real_run(confined, [sys.executable, "-c", program], folder)


def test_the_kernel_refuses_what_goes_round_the_overlay(confined, any_kernel, folder):
    before, command = state_of(folder), [sys.executable, PROGRAMS / "raw.py"]
    assert confined(command, folder).stdout == "tried\n"
    assert state_of(folder) == before
    subprocess.run(command, cwd=folder, env=os.environ | {"TMPDIR": str(folder.parent)}, check=True)
    assert {"new", "folder", "link"} < state_of(folder).keys()


def test_without_a_compiler_writes_are_refused_and_named(confined, no_compiler, folder):
    before = state_of(folder)
    assert confined([sys.executable, PROGRAMS / "raw.py"], folder).stdout == "tried\n"
    for command in ([sys.executable, "-c", "open('a/c', 'w')"], ["sh", "-c", "echo > a/c"]):
        refused = confined(command, folder)
        assert refused.returncode and "write to a/c" in refused.stdout
        assert "--writable" in refused.stdout
    assert state_of(folder) == before


def test_a_writable_folder_is_really_cleared_and_written(confined, folder):
    line = (
        "rm -r a/b && mkdir a/b && echo new | tee a/b/e c a/c && ln -s ../c a/b/f && echo > a/b/f"
    )
    assert confined(["sh", "-c", line], folder, [folder / "a/b", folder / "c"]).returncode == 0
    assert sorted(os.listdir(folder / "a/b")) == ["e", "f"]
    texts = [(folder / name).read_text() for name in ("a/b/e", "c", "a/c")]
    assert texts == ["new\n", "new\n", "the user's a/c\n"]


def test_moving_a_folder_leaves_a_writable_one_inside_it(confined, folder):
    before = state_of(folder)
    done = confined(["sh", "-c", "mv a old && cat old/b/c && rm -r old"], folder, [folder / "a/b"])
    assert (done.stdout, state_of(folder)) == ("the user's a/b/c\n", before)


def test_caches_are_kept_but_not_what_lies_beside_them(confined, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    monkeypatch.chdir(folder)
    assert not confined(["sh", "-c", "touch $HF_HOME/hub/a $HF_HOME/b new"], folder).returncode
    assert (tmp_path / "hf/hub/a").exists()
    assert not (tmp_path / "hf/b").exists() and not (folder / "new").exists()


@pytest.mark.parametrize("name", ["staged", "staged data: 1"])
def test_tmpdir_is_private_and_shows_what_was_staged(name, confined, tmp_path, monkeypatch):
    staged = plant(tmp_path / name)
    monkeypatch.setattr("tempfile.tempdir", str(staged))
    line = "cd $TMPDIR && cat a/c && echo x | tee new a/c c && cat new a/c c"
    assert confined(["sh", "-c", line], tmp_path).stdout == "the user's a/c\n" + 4 * "x\n"
    assert not (staged / "new").exists()
    assert [(staged / n).read_text() for n in ("a/c", "c")] == [
        "the user's a/c\n",
        "the user's c\n",
    ]


def test_shared_memory_is_left_as_it_was(confined, tmp_path):
    name = f"test-{uuid.uuid4().hex}"
    program = f"""if True:
        import _multiprocessing, _posixshmem, os
        _multiprocessing.SemLock(1, 1, 1, "/{name}", False)
        _posixshmem.shm_open("/{name}-segment", os.O_CREAT | os.O_RDWR)
        os.makedirs("/dev/shm/{name}-folder/inner")
        os.remove("/dev/shm/{name}-data")
        print(sum("{name}" in each for each in os.listdir("/dev/shm")))"""
    (data := Path(f"/dev/shm/{name}-data")).write_text("the user's")
    try:
        assert confined([sys.executable, "-c", program], tmp_path).stdout == "3\n"
        assert list(data.parent.glob(f"*{name}*")) == [data]
    finally:
        data.unlink(missing_ok=True)


def test_a_file_that_is_too_large_to_copy_is_named(confined, folder):
    disk = os.statvfs(os.environ.get("TMPDIR", "/tmp"))
    os.truncate(folder / "c", disk.f_blocks * disk.f_frsize)  # sparse
    done = confined([sys.executable, "-c", "open('c', 'r+')"], folder)
    assert done.returncode and f"--writable {folder / 'c'}" in done.stdout
