"""Worker processes. Each run gets a new one, so no state carries over from one run to the next.

A worker locks its run's directory, so sweeps that share a directory divide the runs.
"""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import Queue

from tqdm import tqdm

from config import Config, UserError
from support import cli
from support.files import LockBusyError
from support.identity import adopt_source_hashes, get_source_hashes
from sweeps import get_process_context
from training.hardware import tune_allocator

Trainer = Callable[[Config], dict]
TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # one process per run


class WorkerPool:
    """A slot per entry of `gpus`: a GPU's id, or None. `run_in_worker` is thread-safe."""

    def __init__(self, trainer: Trainer, gpus: list[str | None]):
        self.trainer = trainer
        self.source_hashes = get_source_hashes()
        self.context = get_process_context()  # modifies os.environ, so before any thread starts
        self.size = len(gpus)
        self.free_slots: Queue[str | None] = Queue()
        for gpu in gpus:
            self.free_slots.put(gpu)
        self.processes: set[BaseProcess] = set()
        self.is_stopping = False

    def run_in_worker(self, config: Config) -> dict:
        """The run's result. Its status may be `failed`, or `busy` if another process has it."""
        gpu = self.free_slots.get()
        try:
            for _ in range(2):  # a worker can be killed for reasons unrelated to its run
                if result := self.run_in_new_process(config, gpu):
                    return result
            return {"status": "failed", "error": "its process was killed twice, possibly for lack of memory"}
        finally:
            self.free_slots.put(gpu)

    def run_in_new_process(self, config: Config, gpu: str | None) -> dict | None:
        """None if the process was killed."""
        if self.is_stopping:
            raise KeyboardInterrupt
        environment = {name: x for name, x in os.environ.items() if name not in TORCHRUN_VARIABLES}
        if gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        receiver, sender = self.context.Pipe(duplex=False)
        arguments = self.trainer, config, environment, self.source_hashes, sender
        process = self.context.Process(target=execute_run, args=arguments)
        with receiver:
            with sender:
                process.start()
            self.processes.add(process)
            if self.is_stopping:  # `stop_workers` may have missed this process
                process.terminate()
            result = None
            with suppress(EOFError):
                result = receiver.recv()
        process.join()
        self.processes.remove(process)
        if self.is_stopping:
            raise KeyboardInterrupt
        if result is None and process.exitcode == 1:  # importing the main script raised
            raise UserError('a worker could not start: a script must call sweep under `if __name__ == "__main__":`')
        return result

    def stop_workers(self) -> None:
        """Send SIGTERM to every worker, which saves its checkpoint and exits."""
        self.is_stopping = True
        for process in list(self.processes):
            process.terminate()


def execute_run(trainer: Trainer, config: Config, environment: dict, source_hashes: dict, sender: Connection) -> None:
    os.environ.clear()  # a forked worker inherits the server's environment, which may be outdated
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent sends SIGTERM instead
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed worker would leak
    multiprocessing.set_start_method("spawn", force=True)  # otherwise Numba creates a semaphore too
    threading.Thread(target=exit_with_parent, daemon=True).start()
    tune_allocator()
    try:
        adopt_source_hashes(source_hashes)
        result = trainer(config)
    except KeyboardInterrupt:
        result = {"status": "failed", "error": "its process was stopped by a signal"}
    except LockBusyError:
        result = {"status": "busy"}
    except (Exception, SystemExit) as error:
        message = cli.format_user_error(error) or repr(error)[:300]
        result = {"status": "failed", "error": message, "traceback": traceback.format_exc()}
    with suppress(BrokenPipeError):  # the parent has exited
        sender.send(result)


def exit_with_parent() -> None:
    """An orphaned worker would keep its run locked and its GPU allocated."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os.kill(os.getpid(), signal.SIGTERM)
