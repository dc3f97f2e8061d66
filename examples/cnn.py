"""An external model: the embedding study's CNN on CIFAR-100, with the same schemes and sweep.

    python examples/cnn.py --scheme sp-scaled sp-embd mup-textbook --width 32 64 128  # downloads
    python examples/cnn.py --data my_images/ --width 16 32  # a subdirectory of images per class

It takes sweep.py's flags. A model of your own needs three things:

1. A role for each tensor. roles.py infers most; here, from the names `embedding` and `head`.
2. A training loop with `param.initialise`, `make_optimizers` and `set_lr`.
3. A `Task`, which tells the sweep how to load the data and train a run.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))  # in a checkout: the wheel omits this line

import hashlib
import math
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.optim import Optimizer

import param
import sweep
from config import Config, UserError
from data.hub import fetch_listing
from optim import make_optimizers, set_lr
from support import cli
from sweeps.directory import Task, train_and_store
from training.metrics import summarize_losses

CIFAR_REPOSITORY = "uoft-cs/cifar100"
DEFAULTS: dict[str, list] = {"data": ["cifar100"], "depth": [3], "width": [32, 64, 128], "dtype": ["float32"]}


class CNN(nn.Module):
    """`depth` residual 3×3 convs of `width` channels. The study does not give its shape."""

    def __init__(self, config: Config, class_count: int):
        super().__init__()
        d = config.width
        self.embedding = nn.Conv2d(3, d, 4, stride=4, bias=False)
        self.norms = nn.ModuleList(nn.GroupNorm(1, d) for _ in range(config.depth + 1))
        self.convs = nn.ModuleList(nn.Conv2d(d, d, 3, padding=1, bias=False) for _ in range(config.depth))
        self.head = nn.Linear(d, class_count, bias=False)
        self.roles = {"convs.*": "output"}  # each writes to the residual stream

    def forward(self, images: Tensor) -> Tensor:
        # The schemes scale only by the width. Dividing by √(the other fan-in) keeps x near 1.
        x = self.embedding(images) / math.sqrt(3 * 4 * 4)
        for norm, conv in zip(self.norms, self.convs, strict=False):
            x = x + conv(F.relu(norm(x))) / 3
        return self.head(F.relu(self.norms[-1](x)).mean((2, 3)))


class Images(NamedTuple):
    pixels: Tensor  # (count, 3, 32, 32), uint8, shuffled
    labels: Tensor
    hash: str
    warnings: tuple[str, ...] = ()


@cache
def load_images(source: str) -> Images:
    if source == "cifar100":
        fetch_listing(CIFAR_REPOSITORY)  # offline, `datasets` would fail only after minutes
        import datasets

        dataset = datasets.load_dataset(CIFAR_REPOSITORY, split="train")
        pairs = [(to_pixel_array(row["img"]), row["fine_label"]) for row in dataset]
    else:
        extensions = Image.registered_extensions()
        files = sorted(x for x in Path(source).glob("[!.]*/[!.]*") if x.suffix.lower() in extensions)
        class_directories = sorted({path.parent for path in files})
        if len(files) < 10 or len(class_directories) < 2:
            raise UserError(f"--data {source} needs a subdirectory per class: at least 2 classes and 10 images")
        pairs = [(to_pixel_array(Image.open(x)), class_directories.index(x.parent)) for x in files]
    order = np.random.default_rng(0).permutation(len(pairs))
    images, labels = (np.array(column)[order] for column in zip(*pairs, strict=True))
    digest = hashlib.sha256(images.tobytes() + labels.tobytes()).hexdigest()[:16]
    return Images(torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels), digest)


def to_pixel_array(image: Image.Image) -> np.ndarray:
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB").resize((32, 32)))


def build_model_and_optimizers(config: Config, class_count: int) -> tuple[CNN, list[Optimizer]]:
    torch.manual_seed(config.seed)
    model = CNN(config, class_count).to(config.device)
    param.initialise(model, config)
    return model, make_optimizers(model, config)


def compute_loss(model: CNN, images: Tensor, labels: Tensor) -> Tensor:
    device = model.head.weight.device
    return F.cross_entropy(model((images.to(device) - 127.5) / 64), labels.to(device))


def load_data(config: Config, record: dict | None) -> Images:
    return load_images(config.data)


def train(config: Config, dataset: Images) -> dict:
    images, labels, *_ = dataset
    val_count = len(labels) // 10  # the first val_count images are the validation set
    model, optimizers = build_model_and_optimizers(config, int(labels.max()) + 1)
    generator = torch.Generator().manual_seed(config.seed)
    losses = []
    for step in range(config.steps):
        indices = torch.randint(val_count, len(labels), (config.batch_size,), generator=generator)
        set_lr(optimizers, config, step)
        model.zero_grad()
        loss = compute_loss(model, images[indices], labels[indices])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.clip or math.inf)
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            break
    total_loss = 0.0
    with torch.no_grad():
        for indices in torch.arange(val_count).split(256):
            total_loss += compute_loss(model, images[indices], labels[indices]).item() * len(indices)
    result = summarize_losses(losses, total_loss / val_count, config.steps)
    return result | {"epochs": config.steps * config.batch_size / (len(labels) - val_count)}


def fill_settings(config: Config) -> Config:
    if config.optimizer == "sophia" or config.dtype != "float32":
        raise UserError(
            f"--optimizer {config.optimizer} with --dtype {config.dtype} is not supported: "
            "this example implements neither Sophia's Hessian pass nor mixed precision"
        )
    return replace(config, lr=param.get_base_lr(config))


TASK = Task(
    fill_settings=fill_settings,
    count_flops=lambda config: 6 * 9 * config.width**2 * config.depth * 64 * config.batch_size * config.steps,
    load_data=load_data,
    train=partial(train_and_store, load_data, train),
    defaults=DEFAULTS,
    script="examples/cnn.py",
)


if __name__ == "__main__":
    cli.run_command(lambda flags: sweep.main(flags, TASK), sweep.parser.parse_flags())
