"""python container.py COMMAND...: runs it as an ordinary user who cannot make a namespace."""

import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys

# unshare, setns and mount, as Docker's seccomp profile refuses them
BLOCKED = (272, 308, 165) if platform.machine() == "x86_64" else (97, 268, 40)

steps = [(0x20, 0, 0, 0)]
for number in BLOCKED:
    steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
steps.append((0x06, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert not libc.prctl(38, 1, 0, 0, 0)
assert not libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)))
assert subprocess.run(["unshare", "--user", "true"], capture_output=True).returncode

command = sys.argv[1:]
if os.getuid() == 0:  # the user may still read everything, since Python may lie in root's home
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *reading, *command]
os.execvp(command[0], command)
