"""Run a command under Landlock: `python <this file> ABI FOLDER PORT COMMAND...`.

With an ABI of 0 nothing is confined. This process stays behind as the command's parent, so that it
can end whatever the command leaves running. It needs only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import struct
import sys
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_PATH_RULE, _PORT_RULE = 1, 2
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_CONNECT_TCP = _SCOPE_SIGNAL = 1 << 1


def landlock_abi() -> int:
    """The version of Landlock that the kernel has, or 0."""
    with contextlib.suppress(OSError):
        return _call("syscall", _CREATE_RULESET, 0, 0, 1) if sys.platform == "linux" else 0
    return 0


def _call(function: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in arguments)
    if (result := int(getattr(ctypes.CDLL(None, use_errno=True), function)(*words))) < 0:
        raise OSError(ctypes.get_errno(), f"{function} {arguments[0]!r} failed")
    return result


if sys.platform != "win32":

    def _confine(abi: int, folder: str, port: int) -> None:
        truncate = _TRUNCATE if abi >= 3 else 0
        writes = _WRITE_FILE | _REMOVE_AND_MAKE | truncate | (_REFER if abi >= 2 else 0)
        connect = _CONNECT_TCP if abi >= 4 else 0
        handled = struct.pack("=QQQ", writes, connect, _SCOPE_SIGNAL if abi >= 6 else 0)
        rules = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
        # Threads are named by writing to /proc/self/task, as the CUDA driver does.
        for path, rights in ((folder, writes), ("/dev", writes), ("/proc", _WRITE_FILE | truncate)):
            rule = struct.pack("=Qi", rights, os.open(path, os.O_RDONLY))
            _call("syscall", _ADD_RULE, rules, _PATH_RULE, rule, 0)
        if connect:
            _call("syscall", _ADD_RULE, rules, _PORT_RULE, struct.pack("=QQ", connect, port), 0)
        _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, rules, 0)

    def _end_the_rest() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)  # all that macOS can do
        with contextlib.suppress(ChildProcessError):
            while sys.platform == "linux":  # each child that dies leaves its own children to us
                for stat in Path("/proc").glob("[0-9]*"):
                    with contextlib.suppress(OSError):
                        parent = (stat / "stat").read_bytes().rpartition(b")")[2].split()[1]
                        if int(parent) == os.getpid():
                            os.kill(int(stat.name), signal.SIGKILL)
                os.wait()

    def main(abi: str, folder: str, port: str, *command: str) -> None:
        if sys.platform == "linux":
            _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if (child := os.fork()) == 0:
            if int(abi):
                _confine(int(abi), folder, int(port))
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores
            try:
                os.execvp(command[0], command)
            except OSError as error:
                print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
                sys.exit(127)
        try:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            while (ended := os.wait())[0] != child:
                pass
        finally:
            _end_the_rest()
        if (code := os.waitstatus_to_exitcode(ended[1])) < 0:  # end as the command did
            with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        sys.exit(code)

    if __name__ == "__main__":
        main(*sys.argv[1:])
