"""A module of its own because the decorator imports Dynamo, which takes a second, and only compiled code needs it."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def call_while_tracing(function: Callable, *arguments: Any) -> Any:
    """torch.compile calls `function` once, without tracing it, and treats the result as a constant."""
    return function(*arguments)
