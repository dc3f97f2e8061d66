"""Train a hybrid on an array of tokens, with the core alone. It takes a few seconds.

train.py adds flags, files, a log and checkpoints, and gives the same losses on the same tokens.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))  # in a checkout: the wheel omits this line

import numpy as np

from batches import Corpus
from config import Config
from trainer import build_model_and_optimizers, compute_val_loss, run_steps

config = Config(
    recipe="fast",
    arch="MT",  # a Mamba block, then a Transformer block
    width=32,
    depth=2,
    head_dim=16,
    steps=100,
    batch_size=8,
    seq_len=64,
    device="cpu",
    dtype="float32",
)

# Each byte of the text is a token, and 0 ends it. The last tenth is for validation.
text = "".join(f"{n} squared is {n * n}.\n" for n in range(600))
tokens = np.frombuffer(text.encode() + b"\0", np.uint8)
val_count = len(tokens) // 10
corpus = Corpus(train=tokens[:-val_count], val=tokens[-val_count:])

model, optimizers = build_model_and_optimizers(config, vocab_size=256)
for step, metrics in enumerate(run_steps(model, optimizers, config, corpus), 1):
    if step % 20 == 0:
        print(f"step {step}: loss {metrics['loss']:.6f}, gradient norm {metrics['grad_norm']:.3f}")
print(f"validation loss {compute_val_loss(model, config, corpus):.6f}")
