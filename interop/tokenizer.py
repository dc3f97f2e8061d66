"""Converting a run's tokenizer to a transformers tokenizer that produces the same token ids."""

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from data import tokens

EOS_TOKEN = "<|endoftext|>"


def build_byte_translation_table() -> dict[int, int]:
    """A byte-level vocabulary maps each printable byte to itself, and the other bytes to code points from 256 up."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    return {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - printable))}


def build_byte_level_bpe(ranks: dict[bytes, int], eos_token_id: int, pattern: str | None) -> Any:
    """tiktoken merges any adjacent pair that forms a token, lowest rank first, so each such pair is a BPE merge."""
    table = build_byte_translation_table()
    vocab = {token.decode("latin-1").translate(table): rank for token, rank in ranks.items()}
    merges = []
    for token in sorted(vocab, key=vocab.__getitem__):
        pairs = [(token[:index], token[index:]) for index in range(1, len(token))]
        merges += [(left, right) for left, right in pairs if left in vocab and right in vocab]
    bpe = models.BPE(vocab | {EOS_TOKEN: eos_token_id}, merges, unk_token=EOS_TOKEN, ignore_merges=bool(merges))

    steps: list = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pattern:  # in the regex dialect of `tokenizers`, {1,3}+ is not possessive, and $ matches at each line's end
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
        tokenizer.post_processor = None  # it may add special tokens that the training data did not have
    else:
        encoding = tokens.load_tiktoken_encoding(name)
        ranks = {token: encoding.encode_single_token(token) for token in encoding.token_byte_values()}
        vocabulary = tokens.read_cached_vocabulary(name.removesuffix("-4k"), tokens.download_tiktoken_vocabulary)
        tokenizer = build_byte_level_bpe(ranks, eos_token_id, json.loads(vocabulary)["pat_str"])
    eos_token = tokenizer.id_to_token(eos_token_id)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=eos_token,
        eos_token=eos_token,
        pad_token=eos_token,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
