"""The global random number generators that a layer may use: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def seed_rngs(seed: int, device: str) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)
    if device != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def get_rng_state(device: str) -> dict:
    """Only tensors and built-in types, so that `torch.load(weights_only=True)` reads it."""
    numpy_state: Any = np.random.get_state()
    algorithm, key, *position = numpy_state
    state = {"python": random.getstate(), "numpy": (algorithm, key.tolist(), *position), "torch": torch.get_rng_state()}
    if device != "cpu":
        state[device] = torch.get_device_module(device).get_rng_state()
    return state


def set_rng_state(state: dict, device: str) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device in state:
        torch.get_device_module(device).set_rng_state(state[device])


@contextmanager
def fork_rngs(device: str, initial_state: dict | None = None) -> Iterator[None]:
    """Restore every generator's state on exit. The body starts from `initial_state`, if given."""
    previous_state = get_rng_state(device)
    if initial_state:
        set_rng_state(initial_state, device)
    try:
        yield
    finally:
        set_rng_state(previous_state, device)


def call_with_recompute(module: nn.Module, *inputs: Any) -> Tensor:
    """Save only the inputs, and rerun `module` in backward. torch restores only its own RNGs."""
    recompute_context = fork_rngs("cpu", get_rng_state("cpu"))
    return checkpoint(module, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), recompute_context))
