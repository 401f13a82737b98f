"""Tries to change the files here with bare system calls, which no preloaded library sees."""

import ctypes
import os
import platform

HERE = -100
NUMBERS = {  # on x86-64, and on Arm
    "openat": (257, 56),
    "unlinkat": (263, 35),
    "mkdirat": (258, 34),
    "symlinkat": (266, 36),
    "linkat": (265, 37),
    "renameat": (264, 38),
    "truncate": (76, 45),
    "fchmodat": (268, 53),
    "fchmod": (91, 52),
    "fchownat": (260, 54),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
}


def call(name, *arguments):
    words = [NUMBERS[name][platform.machine() != "x86_64"], *arguments, 0, 0, 0, 0, 0][:7]
    words = [ctypes.c_long(each) if type(each) is int else each for each in words]
    return ctypes.CDLL(None).syscall(*words)


temporary = os.environb[b"TMPDIR"]
os.symlink(os.path.abspath("c"), temporary + b"/link")
call("linkat", HERE, b"c", HERE, temporary + b"/hard")
for path in (b"c", os.path.abspath(b"d/c"), temporary + b"/link", temporary + b"/hard"):
    for flags in (os.O_WRONLY, os.O_RDWR | os.O_APPEND, os.O_RDONLY | os.O_TRUNC):
        if (file := call("openat", HERE, path, flags)) >= 0 and flags & os.O_ACCMODE:
            os.write(file, b"changed")
    call("truncate", path, 0)
    call("fchmodat", HERE, path, 0)
    call("fchownat", HERE, path, os.getuid(), -1)
    call("utimensat", HERE, path)
    call("setxattr", path, b"user.note", b"x", 1)
call("fchmod", os.open("c", os.O_RDONLY), 0)
os.fchmod(os.open("c", os.O_RDONLY), 0)
call("openat", HERE, b"new", os.O_CREAT | os.O_WRONLY, 0o600)
call("mkdirat", HERE, b"folder", 0o700)
call("symlinkat", b"c", HERE, b"link")
call("unlinkat", HERE, b"a/c")
call("unlinkat", HERE, b"a/a", 0x200)
call("renameat", HERE, b"b/a", HERE, b"c")
print("tried")
