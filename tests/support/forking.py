"""A launcher like torchrun, whose ranks share one import of a framework.

Run as `python forking.py RANKS MODULE SCRIPT [ARGS ...]`. It imports the file MODULE, and then
forks RANKS processes that each run SCRIPT. A framework's import takes far longer than a test's
training, and under torchrun every rank would repeat it.
"""

import gc
import importlib
import os
import runpy
import signal
import socket
import sys
from pathlib import Path


def fork(ranks):
    """Returns in each rank, with torchrun's variables set. The parent waits for them and exits."""
    # The port stays reserved while this socket is bound, and rank 0 may still listen on it.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    host, port = reserved.getsockname()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    gc.freeze()  # or each rank's collector would walk the whole framework, and so copy its pages
    running = set()
    for rank in range(ranks):
        if not (child := os.fork()):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            return
        running.add(child)
    while running:
        child, status = os.wait()
        running.discard(child)
        if status:
            for other in running:
                os.kill(other, signal.SIGKILL)
            sys.exit(f"a rank ended with status {os.waitstatus_to_exitcode(status)}")
    sys.exit()


if __name__ == "__main__":
    _, count, module, *sys.argv = sys.argv
    sys.path[0] = str(Path(module).parent)
    importlib.import_module(Path(module).stem)
    fork(int(count))
    runpy.run_path(sys.argv[0], run_name="__main__")
