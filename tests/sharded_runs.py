"""The script that test_sharding.py starts under torchrun. One launch trains every run, to import torch once."""

import errno
import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import batches
import data
import layers
import optim
import parallel
import train
import trainer
from config import Config, UserError
from training.resolve import resolve_config, start_training

RANK = parallel.get_rank()


def compute_first_gradients(settings):
    """The whole gradients of the first step, and the number of matrices that this rank orthogonalized."""
    config = resolve_config(Config(**settings))
    with parallel.init_process_group("cpu"), mock.patch("optim.orthogonalize", wraps=optim.orthogonalize) as spy:
        model, optimizers = start_training(config)
        next(trainer.run_steps(model, optimizers, config, data.load_corpus(config)))
        gradients = {name: parallel.to_plain_tensor(x.grad) for name, x in model.named_parameters()}
    return gradients, sum(len(call.args[0]) for call in spy.call_args_list)


def train_with_fault(settings, fault):
    """On the last rank: Ctrl-C in step 5, or a full disk or SIGKILL in the save after step 6."""
    current_step = 0

    def get_batch(corpus, config, step, original=batches.get_train_batch):
        nonlocal current_step
        current_step = step + 1
        if fault == "interrupt" and current_step == 5:
            signal.raise_signal(signal.SIGINT)
        return original(corpus, config, step)

    def fsync(descriptor, original=os.fsync):
        if current_step >= 7 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if current_step >= 7 and fault == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(descriptor)

    with ExitStack() as patches:
        if parallel.get_world_size() - 1 == RANK:
            patches.enter_context(mock.patch("batches.get_train_batch", get_batch))
            patches.enter_context(mock.patch("os.fsync", fsync))
        try:
            train.train(**settings, quiet=True)
        except (KeyboardInterrupt, UserError) as error:
            Path(f"{settings['out']}-{RANK}.txt").write_text(str(error))


def train_and_record_dtypes(settings):
    """The dtype in which each type of module gets its weight in training."""
    dtypes = {}

    def record_dtype(module, inputs, output):
        if module.training and type(module) in (layers.Linear, layers.RMSNorm):
            dtypes[type(module).__name__] = str(module.weight.dtype)
        if module.training and type(module) is torch.nn.Embedding:
            dtypes["Embedding"] = str(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        train.train(**settings, quiet=True)
    Path(f"{settings['out']}-{RANK}.json").write_text(json.dumps(dtypes))


def train_with_little_memory(settings):
    def split_batch(rows, config, *arguments, original=parallel.split_batch):
        if config.micro_batch == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(rows, config, *arguments)

    with mock.patch("parallel.split_batch", split_batch):
        train.train(**settings, quiet=True)


if __name__ == "__main__":
    for job, settings in json.loads(Path(sys.argv[1]).read_text()):
        if job == "train":
            train.train(**settings, quiet=True)
        elif job == "gradients":
            torch.save(compute_first_gradients(settings), f"{settings['out']}-{RANK}.pt")
        elif job == "gather dtypes":
            train_and_record_dtypes(settings)
        elif job == "out of memory":
            train_with_little_memory(settings)
        else:
            train_with_fault(settings, job)
