"""Run scripts in forked processes, so that torch is imported once. Each input line is a JSON [directory, *argv]."""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import torch._dynamo.config  # noqa: F401
from numba.core.registry import cpu_target


def run_script(directory, argv):
    os.chdir(directory)
    with open("output.txt", "w") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    sys.argv = argv
    sys.path[0] = str(Path(argv[0]).parent)
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # two edits within one second would otherwise share a .pyc
    cpu_target.target_context.refresh()
    for line in sys.stdin:
        directory, *argv = json.loads(line)
        process = multiprocessing.get_context("fork").Process(target=run_script, args=(directory, argv))
        process.start()
        process.join()
        print(process.exitcode, flush=True)
