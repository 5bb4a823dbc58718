"""Runs Python, with the arguments given, in a network namespace that has only loopback."""

import fcntl
import os
import socket
import struct
import sys

SET_FLAGS, UP = 0x8914, 1

if sys.argv[1] != "inside":
    again = sys.executable, __file__, "inside", *sys.argv[1:]
    os.execvp("unshare", ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid()), *again])
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
