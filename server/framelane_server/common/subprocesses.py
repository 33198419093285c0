"""Launches subprocesses that do not outlive their parent."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1
_PARENT_PID_VARIABLE = "_FRAMELANE_PARENT_PID"


def build_module_command(
    module: str, *arguments: object, python: str = sys.executable
) -> list[str]:
    """Returns the command that runs `module`, without the working directory on `sys.path`."""
    return [python, "-P", "-m", module, *map(str, arguments)]


def start_subprocess(
    command: Sequence[str], env: Mapping[str, str] = os.environ, **options: Any
) -> subprocess.Popen[bytes]:
    """Starts `command`, whose entry point should call `exit_with_parent`.

    `options` are those of `subprocess.Popen`, and `stdin` defaults to /dev/null.
    """
    options.setdefault("stdin", subprocess.DEVNULL)
    env = {**env, _PARENT_PID_VARIABLE: str(os.getpid())}
    return subprocess.Popen(command, env=env, **options)


def exit_with_parent() -> None:
    """Makes the kernel kill this process, even if it is hung or stopped, when its parent exits.

    Strictly, the signal is sent when the thread that called `start_subprocess` exits.
    """
    parent_pid = int(os.environ.get(_PARENT_PID_VARIABLE, os.getppid()))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:  # It exited before the signal was set.
        os._exit(1)
