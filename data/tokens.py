"""One interface to all tokenizers. None of them searches the text for special tokens."""

import itertools
import json
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import UserError
from support.files import get_cache_directory, hash_repr, hold_lock, write_text

# Hard-coded so that --dry-run works offline. GPT-NeoX's size is padded, as in Pythia.
VOCAB_SIZES = {"bytes": 256, "gpt2-4k": 4096, "gpt2": 50257, "cl100k_base": 100277, "gpt-neox": 50304}
NEOX_REPOSITORY = "EleutherAI/pythia-70m"
TEMPLATE_NAME = "chat_template.jinja"
# In order of priority.
END_OF_TEXT_PATTERNS = (r".*end.?of.?(text|sentence).*", r"</s>", r"\W*eo[st]\W*", r"\[SEP\]")
ROUND_TRIP_TEXT = "Mixed  case, naïve 你好 🙂\n\n\tend."


class Tokenizer(NamedTuple):
    encode: Callable[[str], np.ndarray]
    decode: Callable[[list[int]], bytes]  # decodes the end-of-text token as a newline
    end_of_text: int
    vocab_size: int


def is_custom(name: str) -> bool:
    """Whether `name` refers to a tokenizer.json, local or on the hub."""
    return name not in VOCAB_SIZES


def get_vocab_size(name: str) -> int:
    return get_tokenizer(name).vocab_size if is_custom(name) else VOCAB_SIZES[name]


def get_tokenizer_id(name: str) -> str:
    """The name of a built-in tokenizer, or the content hash of a tokenizer.json."""
    return f"file-{hash_repr(read_tokenizer_json(name))}" if is_custom(name) else name


def get_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return Tokenizer(encode_bytes, lambda tokens: bytes(tokens).replace(b"\0", b"\n"), 0, 256)
    if is_custom(name) or name == "gpt-neox":
        return build_json_tokenizer(read_tokenizer_json(name), name)
    return build_tiktoken_tokenizer(name)


def encode_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def is_lossy(tokenizer: Tokenizer) -> bool:
    """Whether decoding fails to restore the text: it is normalized, or there is no decoder."""
    return tokenizer.decode(tokenizer.encode(ROUND_TRIP_TEXT).tolist()) != ROUND_TRIP_TEXT.encode()


def count_predicted_bytes(tokenizer: Tokenizer, tokens: list[int]) -> int:
    """The decoded length of all tokens but the first, which is only an input."""
    return len(tokenizer.decode(tokens)) - len(tokenizer.decode(tokens[:1]))


def read_cached_vocabulary(name: str, download: Callable[[str], str]) -> str:
    """Vocabularies are stored with the token files, so that a copy of the cache works offline."""
    path = get_cache_directory() / "vocabularies" / f"{name.replace('/', '--')}.json"
    if not path.exists():
        content = download(name)
        with hold_lock(path.with_suffix(".lock")):
            write_text(path, content)
    return path.read_text(encoding="utf-8")


def download_tiktoken_vocabulary(name: str) -> str:
    """The arguments of tiktoken.Encoding, as JSON. TIKTOKEN_CACHE_DIR is tried first."""
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

    try:
        arguments = ENCODING_CONSTRUCTORS[name]()
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot download the {name} vocabulary ({type(error).__name__}): copy "
            f"{get_cache_directory() / 'vocabularies'} from a machine with network access, or use --tokenizer bytes"
        ) from None
    ranks = {token.decode("latin-1"): rank for token, rank in arguments["mergeable_ranks"].items()}
    return json.dumps(arguments | {"mergeable_ranks": ranks})


@cache
def load_tiktoken_encoding(name: str) -> Any:
    import tiktoken

    arguments = json.loads(read_cached_vocabulary(name.removesuffix("-4k"), download_tiktoken_vocabulary))
    ranks = {token.encode("latin-1"): rank for token, rank in arguments["mergeable_ranks"].items()}
    special_tokens = arguments["special_tokens"]
    if name == "gpt2-4k":  # any prefix of BPE's ordered merges is a valid vocabulary
        end_of_text = VOCAB_SIZES[name] - 1
        ranks = {token: rank for token, rank in ranks.items() if rank < end_of_text}
        special_tokens = {"<|endoftext|>": end_of_text}
    return tiktoken.Encoding(name, pat_str=arguments["pat_str"], mergeable_ranks=ranks, special_tokens=special_tokens)


def build_tiktoken_tokenizer(name: str) -> Tokenizer:
    encoding = load_tiktoken_encoding(name)

    def decode_token(token: int) -> bytes:
        try:
            return b"\n" if token == encoding.eot_token else encoding.decode_single_token_bytes(token)
        except KeyError:  # cl100k_base has unused ids
            return b""

    return Tokenizer(
        partial(encoding.encode_to_numpy, disallowed_special=()),
        lambda tokens: b"".join(map(decode_token, tokens)),
        encoding.eot_token,
        VOCAB_SIZES[name],
    )


def read_tokenizer_json(name: str) -> str:
    """The content of a tokenizer.json, given its path, its directory or a hub repository."""
    if name == "gpt-neox":
        return read_cached_vocabulary(NEOX_REPOSITORY, download_tokenizer_json)
    path = Path(name).expanduser()
    if path.is_dir():
        path = path / "tokenizer.json"
    elif not path.exists() and path.suffix != ".json":
        return read_cached_vocabulary(name, download_tokenizer_json)
    if not path.is_file():
        raise UserError(f"--tokenizer {name}: {path} does not exist")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def read_chat_template(name: str) -> str:
    """The template that transformers stores beside the tokenizer.json of `name`, or ""."""
    path = Path(name).expanduser()
    if not is_custom(name) or (path.is_file() and path.name != "tokenizer.json"):
        return ""
    if path.exists():
        return read_template_files(path.parent if path.is_file() else path)
    try:
        return json.loads(read_cached_vocabulary(f"{name}/template", lambda _: download_chat_template(name)))
    except OSError:  # training must work offline, from the cached vocabulary
        print(f"--tokenizer {name}: cannot reach the hub, so an export will have no chat template", file=sys.stderr)
        return ""


def download_chat_template(repository: str) -> str:
    """As a JSON string."""
    import huggingface_hub

    directory = huggingface_hub.snapshot_download(repository, allow_patterns=[TEMPLATE_NAME, "tokenizer_config.json"])
    return json.dumps(read_template_files(Path(directory)))


def read_template_files(directory: Path) -> str:
    if (directory / TEMPLATE_NAME).exists():
        return (directory / TEMPLATE_NAME).read_text(encoding="utf-8-sig")
    config_path = directory / "tokenizer_config.json"
    template = json.loads(config_path.read_bytes()).get("chat_template") if config_path.exists() else None
    if isinstance(template, list):  # named templates
        template = {x["name"]: x["template"] for x in template}.get("default")
    return template or ""


def download_tokenizer_json(repository: str) -> str:
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(repository, "tokenizer.json")
    except Exception as error:
        raise UserError(
            f"--tokenizer {repository} is not a file or one of {', '.join(VOCAB_SIZES)}, and downloading its "
            f"tokenizer.json from the Hugging Face hub failed ({type(error).__name__})"
        ) from None
    return Path(path).read_text(encoding="utf-8-sig")


def load_tokenizer_json(text: str, name: str) -> tuple[Any, int]:
    """The `tokenizers.Tokenizer` and its end-of-text id. That token is added if missing."""
    import tokenizers

    try:
        # Truncation would drop the ends of documents, and BPE dropout would randomize the tokens.
        definition = json.loads(text) | {"truncation": None, "padding": None}
        definition["model"].pop("dropout", None)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        added_tokens = [x["content"] for x in sorted(definition["added_tokens"], key=lambda x: x["id"])]
        matches = [
            token
            for pattern, token in itertools.product(END_OF_TEXT_PATTERNS, added_tokens)
            if re.fullmatch(pattern, token, re.IGNORECASE)
        ]
        end_of_text = matches[0] if matches else "<|endoftext|>"
        tokenizer.add_special_tokens([end_of_text])
        return tokenizer, compile_tokenizer(tokenizer).token_to_id(end_of_text)
    except Exception as error:  # tokenizers 0.23 raises plain Exception
        raise UserError(f"--tokenizer {name} is not a valid tokenizer.json ({error!r})") from None


def compile_tokenizer(tokenizer: Any) -> Any:
    """tokenizers 1.0 encodes with a compiled object. 0.23, which transformers needs, has none."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@cache
def build_json_tokenizer(text: str, name: str) -> Tokenizer:
    parsed, end_of_text = load_tokenizer_json(text, name)
    tokenizer = compile_tokenizer(parsed)
    if tokenizer is parsed:  # tokenizers 0.23, where only the batch methods release the GIL
        tokenizer.encode_special_tokens = True
        encode_batch = tokenizer.encode_batch_fast
    else:
        encode_batch = partial(tokenizer.encode_batch, encode_special_tokens=True)

    def encode(text: str) -> np.ndarray:
        return np.array(encode_batch([text], add_special_tokens=False)[0].ids, np.uint32)

    def decode(tokens: list[int]) -> bytes:
        parts = []
        for is_end_of_text, group in itertools.groupby(tokens, lambda token: token == end_of_text):
            ids = list(group)
            parts.append("\n" * len(ids) if is_end_of_text else tokenizer.decode(ids, skip_special_tokens=False))
        return "".join(parts).encode()

    return Tokenizer(encode, decode, end_of_text, max(tokenizer.get_vocab().values()) + 1)
