"""The script that test_distributed.py starts under torchrun. One launch trains every run, to import torch once."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from torch import nn

import batches
import layers
import model
from support.files import read_json
from train import train

RANK = int(os.environ["RANK"])
masks = []


class DropoutMLP(layers.SwiGLU):
    def __init__(self, config):
        super().__init__(config)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x, context):
        mask = self.dropout(torch.ones_like(x))
        if self.training:
            masks.append(mask)
        return super().forward(x, context) * mask


def interrupt_rank1(corpus, config, step, get_train_batch=batches.get_train_batch):
    if config.out.endswith("resumed") and step == 4 and RANK == 1:
        signal.raise_signal(signal.SIGINT)
    return get_train_batch(corpus, config, step)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    model.BLOCKS["T"] = [[layers.Attention], [DropoutMLP]]
    batches.get_train_batch = interrupt_rank1
    for name, settings in read_json(directory / "settings.json").items():
        if name == "resumed":
            with suppress(KeyboardInterrupt):
                train(**settings, quiet=True)
                sys.exit("the run was not interrupted")
        train(**settings, quiet=True)
    torch.save(masks[-1], directory / f"mask-{RANK}.pt")
