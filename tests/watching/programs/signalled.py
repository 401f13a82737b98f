"""`signalled.py LOG handle|default`: notes each signal that it gets, or leaves them all alone."""

import os
import resource
import signal
import sys

log = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
reader, writer = os.pipe()
os.set_blocking(writer, False)
if sys.argv[2] == "handle":
    signal.set_wakeup_fd(writer)  # it counts two signals that a handler might see as one
    for name in sys.argv[3:]:
        signal.signal(getattr(signal, name), lambda *_: None)
os.write(log, b"%d\n" % os.getpid())
while True:
    os.write(log, signal.Signals(os.read(reader, 1)[0]).name.encode() + b"\n")
