"""Replacements for `Task.train`. Every worker imports this module, so it imports neither pytest nor conftest."""

import math
import os
import signal
import sys
from pathlib import Path

from support.directories import write_result


def fail_by_seed(config):
    """Seed 1 runs out of memory, seed 2 is always killed, seed 3 is killed once, and seed 4 exits."""
    marker = Path(config.out)
    if config.seed == 1:
        raise MemoryError
    if config.seed == 2 or (config.seed == 3 and not marker.exists()):
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if config.seed == 4:
        sys.exit(1)
    return {"status": "done"}


def write_tied_losses(config):
    """LRs 1 and 3 tie. Seed 42, and with --clip 2 every seed, prefers 1 at width 32 and 3 at width 64."""
    penalty = 0.015 * (config.seed == 42 or config.clip == 2) * ((config.lr == 1) == (config.width == 64))
    noise = 0.02 * (config.seed == 42) * ((config.lr < 0.2) + (config.lr == 10))
    return write_loss(config, 3 * (1 + 0.06 * math.log(config.lr / 3**0.5, 3) ** 2 + penalty + noise))


def write_power_law_loss(config):
    """The best LR is 1, and the loss decreases with the width and the token count."""
    scale = config.width * config.steps * config.tokens_per_step
    return write_loss(config, (2 + 20 * scale**-0.2) * (1 + 0.02 * math.log2(config.lr) ** 2))


def write_loss(config, loss):
    return write_result(Path(config.out), {"status": "done", "train_loss": loss, "val_loss": loss, "epochs": 0.1})
