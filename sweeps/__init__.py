"""Many runs: grids, searches and their workers. This file starts the fork server.

Importing torch takes longer than a narrow run, so one process does it and forks each worker.
"""

import multiprocessing
import os
import signal
import sys
from typing import Any


def get_process_context() -> Any:
    """Forking is safe only on Linux. The server never initializes CUDA, so its workers can."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    try:
        start_server()
    except OSError:  # its socket's path is too long under this TMPDIR
        return multiprocessing.get_context("spawn")
    return multiprocessing.get_context("forkserver")


def start_server() -> None:
    """Unless it is running. It gets our sys.path, so it imports this copy of the code."""
    from multiprocessing import forkserver

    previous_environment = dict(os.environ)
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        forkserver.set_forkserver_preload([f"{__name__}.preload"])
        forkserver.ensure_running()
    finally:
        for name in "PYTHONPATH", "PYTHONSAFEPATH":
            del os.environ[name]
        os.environ.update(previous_environment)


def start_server_early() -> None:
    """A command calls this before its own imports, so that the server's run concurrently."""
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server inherits this
    get_process_context()
    signal.signal(signal.SIGINT, previous_handler)
