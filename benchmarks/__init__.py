"""Timing several implementations of the same work in one run.

A case yields rows. A row is a title and its candidates, ours first. A candidate is a function that
does any setup and returns the workload to time, or else a duration in seconds that was obtained in
another way.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from config import RECIPES, UserError

Workload = Callable[[], Any]
Candidate = Callable[[], Workload]
Rows = Iterator[tuple[str, Mapping[str, Candidate | float]]]

PEER_MODULES = ("mamba_ssm", "causal_conv1d", "fla", "mambapy", "transformers", "nanochat")
FAST_SETTINGS: dict = RECIPES["fast"] | dict(recipe="fast", copied_recipe=None)  # for `replace`
ROUND_COUNT = 15
MIN_ROUND_SECONDS = 0.02  # a shorter workload is repeated within each round


def measure_seconds(workload: Workload, repeat_count: int = 1) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeat_count):
        workload()
    synchronize()
    return (time.perf_counter() - start) / repeat_count


def time_candidates(
    candidates: Mapping[str, Candidate | float], round_count: int = ROUND_COUNT
) -> dict[str, float | str]:
    """Each candidate's median seconds, or its error. Interleaving spreads the machine's noise."""
    results: dict[str, Any] = dict(candidates)
    workloads = {}
    for name, candidate in candidates.items():
        if isinstance(candidate, float):
            continue
        try:
            workload = candidate()
            warm_seconds = min(measure_seconds(workload) for _ in range(4 if torch.cuda.is_initialized() else 2))
            workloads[name] = workload, max(1, int(MIN_ROUND_SECONDS / warm_seconds))
        except Exception as error:
            if name == "ours" and not isinstance(error, UserError):
                raise
            results[name] = describe_error(error)
    rounds = [{name: measure_seconds(*workloads[name]) for name in workloads} for _ in range(round_count)]
    return results | {name: statistics.median(seconds[name] for seconds in rounds) for name in workloads}


def describe_error(error: Exception) -> str:
    """A peer that is installed but fails to import, as under another torch, counts as failed."""
    if isinstance(error, ModuleNotFoundError) and error.name in PEER_MODULES:
        return "not installed"
    return "failed: " + " ".join(repr(error).replace("|", "/").split())[:300]


def capture_on_gpu(workload: Workload, device: str) -> Workload:
    """On a GPU, replay the workload as a CUDA graph, which excludes the Python overhead."""
    if device != "cuda":
        return workload
    workload()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        workload()
    # The graph does not own its inputs.
    return lambda inputs_owner=workload: graph.replay()  # type: ignore[misc]
