"""The schemes on six language models from transformers and torch, which nanohybrid did not define.

    python examples/external_models.py results/external_models.toml

It takes sweep.py's flags, with one of MODEL_NAMES for --arch. The models train on bytes.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))  # in a checkout: the wheel omits this line

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import batches
import data
import param
import sweep
from batches import Corpus
from config import Config, UserError
from optim import make_optimizers, set_lr
from parallel import to_device
from support import cli
from sweeps.directory import Task, train_and_store
from training.metrics import summarize_losses

MODEL_NAMES = ("llama", "gpt2", "mamba2", "qwen3-next", "mixtral", "encoder")
VOCAB_SIZE = 256


class EncoderModel(nn.Module):
    """nn.TransformerEncoder with a causal mask and learned positions."""

    def __init__(self, width: int, seq_len: int, depth: int, head_dim: int):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB_SIZE, width)
        self.positions = nn.Embedding(seq_len, width)
        layer = nn.TransformerEncoderLayer(width, width // head_dim, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.decoder = nn.Linear(width, VOCAB_SIZE)

    def forward(self, tokens: Tensor) -> SimpleNamespace:
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        return SimpleNamespace(logits=self.decoder(self.encoder(x, mask, is_causal=True)))


def build_external_model(name: str, width: int, seq_len: int, depth: int = 2, head_dim: int = 16) -> nn.Module:
    """`model(tokens).logits` are its logits."""
    if name == "encoder":
        return EncoderModel(width, seq_len, depth, head_dim)
    import transformers

    transformers.logging.set_verbosity_error()
    heads = width // head_dim
    attention = dict(num_attention_heads=heads, num_key_value_heads=heads, head_dim=head_dim)
    deltanet = dict(linear_key_head_dim=head_dim, linear_value_head_dim=head_dim)
    deltanet |= dict(linear_num_key_heads=heads, linear_num_value_heads=heads)
    experts = dict(num_experts=4, moe_intermediate_size=width, shared_expert_intermediate_size=width)
    settings: dict[str, dict[str, Any]] = {
        "llama": attention | dict(intermediate_size=3 * width),
        "gpt2": dict(n_head=heads, n_positions=seq_len, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
        "mamba2": dict(num_heads=2 * heads, head_dim=head_dim, state_size=16, n_groups=1, chunk_size=16),
        "qwen3-next": attention | deltanet | experts | dict(num_experts_per_tok=2, full_attention_interval=2),
        "mixtral": attention | dict(intermediate_size=2 * width, num_local_experts=4, num_experts_per_tok=2),
    }
    common = dict(vocab_size=VOCAB_SIZE, hidden_size=width, num_hidden_layers=depth, tie_word_embeddings=False)
    common |= dict(use_cache=False, pad_token_id=0, bos_token_id=0, eos_token_id=0)
    config = transformers.AutoConfig.for_model(name.replace("-", "_"), **common, **settings[name])
    return transformers.AutoModelForCausalLM.from_config(config)


def compute_loss(model: nn.Module, batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())


def train(config: Config, corpus: Corpus) -> dict:
    corpus = data.read_for_run(corpus, config)
    torch.manual_seed(config.seed)
    model = build_external_model(config.arch, config.width, config.seq_len, config.depth, config.head_dim)
    param.initialise(model.to(config.device), config)
    optimizers = make_optimizers(model, config)
    losses = []
    for step in range(config.steps):
        set_lr(optimizers, config, step)
        model.zero_grad()
        loss = compute_loss(model, to_device(batches.get_train_batch(corpus, config, step), config.device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.clip or torch.inf)
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        windows = to_device(batches.get_val_batch(corpus, config), config.device)
        val_loss = sum(compute_loss(model, rows).item() * len(rows) for rows in windows.split(32)) / len(windows)
    result = summarize_losses(losses, val_loss, config.steps)
    return result | {"epochs": data.count_epochs(corpus, config)}


def fill_settings(config: Config) -> Config:
    if config.arch not in MODEL_NAMES:
        raise UserError(f"--arch {config.arch}: choose from {', '.join(MODEL_NAMES)}")
    if config.optimizer == "sophia" or (config.dtype, config.tokenizer) != ("float32", "bytes"):
        raise UserError("this example supports only --dtype float32 and --tokenizer bytes, and not Sophia")
    return replace(config, lr=param.get_base_lr(config))


TASK = Task(
    fill_settings=fill_settings,
    count_flops=lambda config: 6 * 12 * config.width**2 * config.depth * config.tokens_per_step * config.steps,
    load_data=data.open_corpus,
    train=partial(train_and_store, data.open_corpus, train),
    defaults={"arch": ["llama"], "dtype": ["float32"], "tokenizer": ["bytes"]},
    script="examples/external_models.py",
)


if __name__ == "__main__":
    cli.run_command(lambda flags: sweep.main(flags, TASK), sweep.parser.parse_flags())
