"""Writing a model as a transformers directory, reloading it, and comparing the two."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from config import Config, UserError, get_settings
from data import tokens
from data.sources import is_local, list_source_names
from data.tokens import get_tokenizer, is_custom
from interop import hf_conversion
from interop.hf_conversion import FULL_ATTENTION_FAMILIES
from interop.wrapper import NanohybridConfig, NanohybridForCausalLM
from model import Model, get_block_letters
from ops.rng import fork_rngs, seed_rngs
from support.formatting import escape_markdown
from training.flops import count_bigram_rows, count_parameters
from training.model_checks import find_inconsistent_cache

TOLERANCE = 2e-4  # the largest relative error of one position's logits
LOGITS_CHUNK_SIZE = 64  # positions at a time, so that a large vocabulary takes bounded memory
MODEL_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [nanohybrid]
---

# A language model trained with nanohybrid

This is a base model: it continues text, and has had no instruction tuning or safety training.

{usage}

```python
from transformers import pipeline

generate = pipeline("text-generation", "PATH/TO/THIS/DIRECTORY"{pipeline_arguments})
print(generate("The", max_new_tokens=20)[0]["generated_text"])
```

{metadata}
"""
EOS_TOKEN = "<|endoftext|>"
MISMATCH_HINT = "An export has the source files, parameters and buffers, but no patch or other state in memory"


class MismatchError(UserError):
    """The exported model does not compute the trained model's logits."""


def write_model(model: Model, directory: Path) -> Any:
    """Write a stock class if it gives the model's logits, else the wrapper. Returns its config."""
    family = hf_conversion.get_model_family(model.config)
    if family == "llama":
        family = "mistral"  # Llama with a sliding window
    with torch.no_grad(), fork_rngs("cpu"):
        if family:
            try:
                return write_stock_model(model, family, directory)
            except MismatchError:  # a layer was edited, or the class lacks a setting such as --zoh
                pass
        return write_wrapper_model(model, directory)


def write_stock_model(model: Model, family: str, directory: Path) -> Any:
    with convert_errors(MismatchError, f"cannot convert the model to {family}"):
        settings = hf_conversion.convert_settings(model.config, family) | get_common_settings(model)
        config = AutoConfig.for_model(family, architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]], **settings)
        weights = hf_conversion.convert_weights(model, family)
    write_files(model, config, weights, directory)
    # To compare the sliding windows.
    extra_length = 0 if family in hf_conversion.FULL_ATTENTION_FAMILIES else 32
    compare_with_reloaded(model, directory, model.config.seq_len + extra_length)
    return config


def write_wrapper_model(model: Model, directory: Path) -> Any:
    tensors = model.state_dict() | dict(model.named_buffers(remove_duplicate=False))
    if model.config.tie:
        del tensors["head.weight"]
    weights = {f"model.{name}": x.clone() for name, x in tensors.items()}  # no shared storage
    config = NanohybridConfig(
        # The default row count depends on the vocabulary, which may be resized later.
        settings=get_settings(remove_local_paths(model.config)) | {"bigram_rows": count_bigram_rows(model)},
        supports_cache=find_inconsistent_cache(model) is None,
        has_linear_head=has_linear_head(model),
        architectures=[NanohybridForCausalLM.__name__],
        tie_word_embeddings=model.config.tie,
        **get_common_settings(model),
    )
    write_files(model, config, weights, directory)
    compare_with_reloaded(model, directory, model.config.seq_len)
    return config


def has_linear_head(model: Model) -> bool:
    hidden = torch.randn(4, model.config.width) * torch.tensor([[0.1], [1], [10], [100]])
    return torch.allclose(model.compute_logits(hidden), F.linear(hidden, model.head.weight, model.head.bias))


def get_common_settings(model: Model) -> dict:
    eos_token_id = get_tokenizer(model.config.tokenizer).end_of_text
    special_tokens = dict(bos_token_id=eos_token_id, eos_token_id=eos_token_id, pad_token_id=None)
    return special_tokens | {"vocab_size": len(model.head.weight), "dtype": "float32"}


def remove_local_paths(config: Config) -> Config:
    """An export may be published, so it must not contain paths of this machine."""
    data = "local files" if any(map(is_local, list_source_names(config))) else config.data
    tokenizer = "tokenizer.json" if is_custom(config.tokenizer) else config.tokenizer
    return replace(config, data=data, val_data=None, tokenizer=tokenizer)


def write_files(model: Model, config: Any, weights: dict[str, Tensor], directory: Path) -> None:
    tokenizer = convert_tokenizer(model.config.tokenizer)
    special_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], config.eos_token_id)
    generation_config = GenerationConfig(use_cache=getattr(config, "supports_cache", True), **special_tokens)
    weights_path = directory / "model.safetensors"
    with convert_errors(UserError, "cannot write the export"):  # not all of them are OSErrors
        config.save_pretrained(directory)
        generation_config.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        save_file({name: x.contiguous() for name, x in weights.items()}, weights_path, {"format": "pt"})
    shutil.copymode(directory / "config.json", weights_path)  # safetensors uses mode 0600


def compare_with_reloaded(model: Model, directory: Path, length: int) -> None:
    """Raise MismatchError unless transformers loads it, with equal logits on `length` tokens."""
    tokens = torch.randint(len(model.head.weight), (1, length), generator=torch.Generator().manual_seed(0))
    with convert_errors(MismatchError, f"nothing was exported, because it fails when reloaded. {MISMATCH_HINT}"):
        reloaded = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
        is_wrapper = reloaded.config.model_type == "nanohybrid"
        # With a cache, the wrapper's copy of the kernels is not compiled.
        options = dict(use_cache=reloaded.config.supports_cache, calls_compute_logits=True) if is_wrapper else {}
        seed_rngs(0, "cpu")
        actual_hidden = reloaded.base_model(tokens, **{"use_cache": False} | options).last_hidden_state
        seed_rngs(0, "cpu")
        expected_hidden = model.compute_hidden(tokens)
    apply_head = reloaded.model.compute_logits if is_wrapper else reloaded.get_output_embeddings()
    error = measure_logit_error(apply_head, actual_hidden, model.compute_logits, expected_hidden)
    if not error <= TOLERANCE:
        raise MismatchError(
            f"nothing was exported, because the reloaded logits differ from the trained model's (relative error "
            f"{error:.2g}). {MISMATCH_HINT}"
        )


def measure_logit_error(
    actual_head: Callable, actual_hidden: Tensor, expected_head: Callable, expected_hidden: Tensor
) -> float:
    """The largest relative error of one position's logits. NaN if a logit is not finite."""
    errors = []  # floats: small tensors that outlive each chunk's logits would fragment the heap
    for start in range(0, expected_hidden.shape[1], LOGITS_CHUNK_SIZE):
        actual = actual_head(actual_hidden[:, start : start + LOGITS_CHUNK_SIZE])
        expected = expected_head(expected_hidden[:, start : start + LOGITS_CHUNK_SIZE])
        position_errors = (actual - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-30)
        errors.append(position_errors.max().item())
    return torch.tensor(errors).max().item()


@contextmanager
def convert_errors(error_class: type[UserError], message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise error_class(f"{message}: {error}") from error


def describe_usage(exported_config: Any) -> str:
    """The class that the directory loads as, and its requirements and limits."""
    prefix = f"It loads as {exported_config.architectures[0]}"
    if exported_config.model_type == "nanohybrid":
        return f"{prefix}, with trust_remote_code=True, and requires only transformers. Numba or Triton speeds it up."
    if exported_config.model_type in FULL_ATTENTION_FAMILIES:
        return (
            f"{prefix}, and requires only transformers. That class has no sliding window, so it equals the trained "
            f"model only up to the training length, {exported_config.max_position_embeddings} tokens."
        )
    return f"{prefix}, and requires only transformers."


def format_model_card(model: Model, result: dict, exported_config: Any) -> str:
    """`result` is the run's result.json, which is empty for an unfinished run."""
    config = remove_local_paths(model.config)
    metadata = {
        "Blocks": f"{get_block_letters(config)}, width {config.width}",
        "Parameters": f"{count_parameters(model):,}",
        "Data": f"{config.data}, tokenized with {config.tokenizer}",
        "Training": f"{config.steps:,} steps of {config.batch_size} × {config.seq_len} tokens",
        "Recipe": f"{config.recipe}: {config.scheme} and {config.optimizer} at LR {config.lr:g}",
        "Validation loss": f"{result['val_loss']:.4f} nats per token" if result else "none: the run had not finished",
    }
    if result.get("bits_per_byte"):
        metadata["Bits per byte"] = f"{result['bits_per_byte']:.4f}"
    return MODEL_CARD.format(
        usage=describe_usage(exported_config),
        pipeline_arguments=", trust_remote_code=True" if exported_config.model_type == "nanohybrid" else "",
        metadata="\n".join(f"- {name}: {escape_markdown(value)}" for name, value in metadata.items()),
    )


def build_byte_translation_table() -> dict[int, int]:
    """In a byte-level vocabulary a printable byte is itself, and the others start at U+0100."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    return {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - printable))}


def build_byte_level_bpe(ranks: dict[bytes, int], eos_token_id: int, pattern: str | None) -> Any:
    """tiktoken merges any pair that forms a token, lowest rank first, so each is a BPE merge."""
    table = build_byte_translation_table()
    vocab = {token.decode("latin-1").translate(table): rank for token, rank in ranks.items()}
    merges = []
    for token in sorted(vocab, key=vocab.__getitem__):
        pairs = [(token[:index], token[index:]) for index in range(1, len(token))]
        merges += [(left, right) for left, right in pairs if left in vocab and right in vocab]
    bpe = models.BPE(vocab | {EOS_TOKEN: eos_token_id}, merges, unk_token=EOS_TOKEN, ignore_merges=bool(merges))

    steps: list = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pattern:  # in `tokenizers`, {1,3}+ is not possessive, and $ matches at each line's end
        pattern = pattern.replace("{1,3}+", "{1,3}").replace("$", r"\z")
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS_TOKEN])
    return tokenizer


def convert_tokenizer(name: str) -> Any:
    """A transformers tokenizer that gives the same ids as the --tokenizer `name`."""
    eos_token_id = tokens.get_tokenizer(name).end_of_text
    if name == "bytes":
        tokenizer = build_byte_level_bpe({bytes([byte]): byte for byte in range(1, 256)}, eos_token_id, None)
    elif tokens.is_custom(name) or name == "gpt-neox":
        tokenizer, _ = tokens.load_tokenizer_json(tokens.read_tokenizer_json(name), name)
        tokenizer.post_processor = None  # it may add special tokens that training did not have
    else:
        encoding = tokens.load_tiktoken_encoding(name)
        ranks = {token: encoding.encode_single_token(token) for token in encoding.token_byte_values()}
        vocabulary = tokens.read_cached_vocabulary(name.removesuffix("-4k"), tokens.download_tiktoken_vocabulary)
        tokenizer = build_byte_level_bpe(ranks, eos_token_id, json.loads(vocabulary)["pat_str"])
    eos_token = tokenizer.id_to_token(eos_token_id)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=tokens.read_chat_template(name) or None,
        bos_token=eos_token,
        eos_token=eos_token,
        pad_token=eos_token,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
