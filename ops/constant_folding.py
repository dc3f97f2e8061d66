"""A module of its own: the decorator imports Dynamo, which is slow, and often not needed."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def call_while_tracing(function: Callable, *arguments: Any) -> Any:
    """torch.compile calls `function` once, untraced, and treats the result as a constant."""
    return function(*arguments)
