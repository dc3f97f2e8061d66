"""The CPU kernels. This file compiles a function with Numba, and calls it on tensors."""

import sys
import threading
import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

from ops.layout import CHUNK

if sys.platform == "darwin":  # on macOS, Numba's OpenMP runtime conflicts with torch's or conda's
    numba.config.THREADING_LAYER = "workqueue"  # type: ignore[attr-defined]

# A job is one iteration of a kernel's parallel loop. Only compiled code calls jobs and inline
# functions, which compile faster without Python wrappers.
INNER_OPTIONS: dict[str, Any] = dict(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
jit_job = numba.njit(**INNER_OPTIONS)
jit_inline = numba.njit(forceinline=True, **INNER_OPTIONS)
to_int64 = np.int64  # prange's index has two types, and a job would be compiled for both

REGISTER_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
SOURCE_HASH = f"{zlib.crc32(SOURCE):x}_{REGISTER_LANES}_{CHUNK}"


def jit_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """A cached parallel loop. It should only call a job: Numba rewrites what it parallelizes."""
    # Numba's cache key covers the name and the kernel's file, but not the files that it calls.
    function.__qualname__ += f"_{SOURCE_HASH}"
    return numba.njit(parallel=True, cache=True)(function)


class CompilationNotice(event.Listener):
    """Numba reports a compilation only if its cache misses, as after installation."""

    is_printed = False

    def on_start(self, compilation: Any) -> None:
        if not self.is_printed and compilation.data["dispatcher"].py_func.__module__.startswith(str(__package__)):
            self.is_printed = True
            print("compiling CPU kernels, which takes up to a minute; later runs reuse them", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", CompilationNotice())


def launch_kernel(function: Callable[..., None], *arguments: Any) -> None:
    """Call a kernel with torch's thread count, passing each tensor as a flat array."""
    set_thread_count(torch.get_num_threads(), threading.get_ident())
    function(*(to_flat_array(x) if isinstance(x, Tensor) else x for x in arguments))


@lru_cache(maxsize=1)
def set_thread_count(thread_count: int, caller_id: int) -> None:
    """Numba's count is per calling thread. Setting it takes as long as a small kernel."""
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != thread_count:  # Numba's first call resets the shared OpenMP pool
        torch.set_num_threads(thread_count)


def to_flat_array(x: Tensor) -> np.ndarray:
    """A view of x, which must be contiguous."""
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).view(-1).numpy()
