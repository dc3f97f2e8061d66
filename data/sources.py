"""What --data refers to: local files, a dataset on the Hugging Face hub, or a mixture of those."""

import glob
import mimetypes
import os
import re
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from config import Config, UserError
from data.readers import PROSE_SUFFIXES, TABLE_SUFFIXES, get_format_suffix, get_skip_reason
from support.formatting import format_bytes, format_count


class Dataset(NamedTuple):
    path: str
    name: str | None  # the subset
    tokenizer: str
    rows_are_lines: bool = False  # the rows form one document
    validation: str | None = None  # the name of its validation split
    token_count: float | None = None  # approximately, under a tokenizer of GPT-2's size or larger


WIKITEXT = "Salesforce/wikitext"
HUB = {
    "wikitext2": Dataset(WIKITEXT, "wikitext-2-raw-v1", "gpt2", True, "validation", 2.4e6),
    "wikitext103": Dataset(WIKITEXT, "wikitext-103-raw-v1", "cl100k_base", True, "validation", 1.2e8),
    "fineweb-edu": Dataset("HuggingFaceFW/fineweb-edu", "sample-10BT", "cl100k_base", False, None, 1e10),
}

# Excluded from --data builtin: third-party packages, tests and generated tables.
BUILTIN_EXCLUDE_PATTERN = re.compile(
    r"(site|dist)-packages|(idle_)?tests?|encodings|pydoc_data|config-.*|_sysconfig.*|(entities|stringprep)\.py"
)
# The entries that identify the directory of a run, a sweep, a probe or a virtual environment.
IGNORED_DIRECTORY_MARKERS = (
    {"config.json", "log.jsonl"},
    {"sweep.json"},
    {"coords.json", "coords"},
    {"updates.json", "updates"},
    {"pyvenv.cfg"},
)
IGNORED_DIRECTORY_NAMES = ("__pycache__", "node_modules")
GENERATED_PATTERN = re.compile(
    r".*(\.(svg|ipynb|lock|map|min\.js|min\.css)|-lock\.(json|yaml))|cache-[0-9a-f]+.*\.arrow"
)
BINARY_SUFFIXES = ".pyc .o .so .a .dll .dylib .exe .class .jar .pt .safetensors .db".split()
# train.py and test.py are programs, not splits.
SOURCE_CODE_PATTERN = re.compile(
    r"\.(py|ipynb|sh|bat|sbatch|slurm|c|cc|cpp|cu|h|hpp|rs|go|java|[jt]sx?|rb|lua|jl|r|m|ya?ml|toml|cfg|ini)"
)
TRAIN_NAMES = r"train(ing)?"
HELD_OUT_NAMES = r"val|valid|validation|dev|devtest|test(ing)?|eval|evaluation|h[eo]ld[-_ ]?out"


def parse_mixture(data: str) -> dict[str, float]:
    """Source → normalized weight. Empty for one source: an existing path wins over this syntax."""
    path = os.path.expanduser(data)
    if "=" not in data or os.path.exists(path) or next(glob.iglob(path, recursive=True), None):
        return {}
    entries = re.findall(r"(.+?)=([^,=/]*)(?:,|$)", data, re.DOTALL)
    if ",".join(map("=".join, entries)) != data.removesuffix(","):
        example = "'web/=0.7,code/=0.3'"
        raise UserError(f"--data {data}: no such path, and in a mixture each source needs a weight: {example}")
    weights: dict[str, float] = {}
    for source, text in entries:
        match = re.fullmatch(r" *\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?) *(%?) *", text)
        if not match:
            raise UserError(f"--data {data}: the weight of {source} must be a number of 0 or more, not {text!r}")
        if source.strip() in weights:
            raise UserError(f"--data {data}: {source} is listed twice")
        weights[source.strip()] = float(match[1]) / (100 if match[2] else 1)
    total = sum(weights.values())
    if total == 0:
        raise UserError(f"--data {data}: every weight is 0")
    return {source: float(f"{weight / total:.12g}") for source, weight in weights.items() if weight}


def list_source_names(config: Config) -> list[str]:
    return list(parse_mixture(config.data)) or [config.data]


def get_tokenizer_name(config: Config) -> str:
    if config.tokenizer:
        return config.tokenizer
    datasets = filter(None, map(get_hub_dataset, list_source_names(config)))
    return next((x.tokenizer for x in datasets if x.tokenizer != "bytes"), "bytes")


def get_hub_dataset(data: str) -> Dataset | None:
    """Resolve a key of HUB, hf:OWNER/NAME or hf:OWNER/NAME:SUBSET."""
    if not data.startswith("hf:"):
        return HUB.get(data)
    path, _, subset = data.removeprefix("hf:").partition(":")
    return Dataset(path, subset or None, "bytes")


def get_known_token_count(data: str, tokenizer_name: str) -> float | None:
    dataset = get_hub_dataset(data)
    return dataset.token_count if dataset and tokenizer_name in ("gpt2", "cl100k_base", "gpt-neox") else None


def is_local(data: str) -> bool:
    """Whether `data` is a path or a glob pattern."""
    return data not in ("builtin", "recall") and not get_hub_dataset(data)


def find_files(data: str, text_field: str = "text", flag: str = "--data") -> tuple[list[Path], list[str]]:
    """A local source's files in reading order, and warnings about those that are excluded."""
    root, candidates = list_candidates(data, flag)
    held_out = find_held_out_splits(root, candidates)
    generated = find_generated_files(candidates)
    files = []
    skip_reasons = {}
    for path in sort_by_path_hash(root, set(candidates) - held_out.keys()):
        if reason := generated.get(path) or get_skip_reason(path, text_field, len(candidates) == 1):
            skip_reasons[path] = reason
        else:
            files.append(path)

    # A skipped file that is neither media nor generated may be the intended corpus.
    unreadable = [x for x in skip_reasons if not is_media_or_binary(x) and x not in generated]
    if unreadable and (not files or sum_file_sizes(unreadable) > sum_file_sizes(files)):
        largest = max(unreadable, key=get_file_size)
        hint = f"; only {format_bytes(sum_file_sizes(files))} is readable. To select files, use a glob such as '*.md'"
        raise UserError(f"{flag} {data}: {largest} {skip_reasons[largest]}" + (hint if files else ""))
    if not files:
        raise UserError(f"{flag} {data} has no text: expected text, .json, .jsonl, .csv, .parquet or .arrow files")

    warnings = []
    if held_out:
        split_names = format_paths(root, sorted(set(held_out.values())))
        warnings.append(f"{data}: excluded the held-out splits {split_names}; --val-data validates on one")
    if skip_reasons:
        largest = max(skip_reasons, key=get_file_size)
        reason = skip_reasons[largest].split(":")[0]
        warnings.append(f"{data}: skipped {format_file_total(list(skip_reasons))}; {largest.name} {reason}")
    return files, warnings


def list_candidates(data: str, flag: str) -> tuple[Path, list[Path]]:
    """The root directory, and each file that `data` matches, without duplicates."""
    if data == "builtin":
        root = Path(sysconfig.get_path("stdlib")).resolve()
        return root, [x for x in walk_files(root, BUILTIN_EXCLUDE_PATTERN) if x.suffix == ".py"]
    root = Path(data).expanduser()
    if root.is_dir():
        return root.resolve(), list(walk_files(root.resolve()))
    if root.exists():
        return resolve_symlink(root).parent, [resolve_symlink(root)]

    files = {}
    for path in filter(Path.is_file, map(Path, sorted(glob.glob(str(root), recursive=True)))):
        # A directory that the pattern names literally is never ignored.
        matched_parents = [x for x in path.parents if x.name and x.name not in root.parts]
        if not any(map(is_ignored_directory, matched_parents)):
            files[path.resolve()] = resolve_symlink(path)
    if not files:
        names = ", ".join(["builtin", "recall", *HUB])
        raise UserError(f"{flag} {data}: no such file or directory, and not hf:OWNER/NAME or one of {names}")
    return Path(os.path.commonpath([path.parent for path in files.values()])), list(files.values())


def walk_files(root: Path, exclude_pattern: re.Pattern | None = None) -> Iterator[Path]:
    """Each non-hidden file once. Symlinks are visited last, so real paths take precedence."""
    visited = set()
    stack = [root]
    symlinks: list[Path] = []
    while stack or symlinks:
        path = stack.pop() if stack else symlinks.pop(0)
        if not path.exists() and get_format_suffix(path) not in (*TABLE_SUFFIXES, *PROSE_SUFFIXES):
            continue
        stat = path.stat()  # raises for a broken symlink to a corpus file
        file_id = (stat.st_dev, stat.st_ino or path.resolve())
        if file_id in visited:
            continue
        visited.add(file_id)
        if path.is_file():
            yield path
        elif path.is_dir() and (path == root or not is_ignored_directory(path)):
            for name in sorted(os.listdir(path)):
                if not name.startswith(".") and not (exclude_pattern and exclude_pattern.fullmatch(name)):
                    (symlinks if (path / name).is_symlink() else stack).append(path / name)


def resolve_symlink(path: Path) -> Path:
    """Keep the link's name if the target's suffixes differ, as in the hub's cache."""
    return path.resolve() if path.resolve().suffixes == path.suffixes else path.parent.resolve() / path.name


def is_ignored_directory(directory: Path) -> bool:
    has_markers = (all((directory / x).exists() for x in names) for names in IGNORED_DIRECTORY_MARKERS)
    return directory.name in IGNORED_DIRECTORY_NAMES or any(has_markers)


def find_generated_files(files: list[Path]) -> dict[Path, str]:
    """Map each generated file and log to its skip reason."""
    reasons = {path: "is generated" for path in files if GENERATED_PATTERN.fullmatch(path.name)}
    logs = [path for path in files if path.suffix in (".log", ".out", ".err")]
    if sum_file_sizes(logs) < sum_file_sizes(files) / 2:  # otherwise the logs are the corpus
        reasons |= dict.fromkeys(logs, "is a log")
    return reasons if len(files) > 1 else {}


def find_held_out_splits(root: Path, files: list[Path]) -> dict[Path, Path]:
    """Each file of a held-out split → that split: the file, or a directory that contains it.

    A split counts if a training split is its sibling, or for a table anywhere under `root`.
    """
    named_splits = {path: list(iterate_named_splits(root, path)) for path in files}
    train_parents = {entry.parent for splits in named_splits.values() for entry, split in splits if split == "train"}
    tables = {x for x in files if named_splits[x] and get_format_suffix(x) in TABLE_SUFFIXES}
    has_train_table = any(named_splits[path][-1][1] == "train" for path in tables)

    held_out = {}
    for path, splits in named_splits.items():
        for entry, split in reversed(splits):
            is_held_out_table = has_train_table and path in tables and splits[-1][1] == "held_out"
            if split == "held_out" and (entry.parent in train_parents or is_held_out_table):
                held_out[path] = entry
    return held_out


def iterate_named_splits(root: Path, path: Path) -> Iterator[tuple[Path, str]]:
    """Each entry from `root` down to `path` that is named as a `train` or `held_out` split."""
    parts = path.parts[len(root.parts) :]
    if SOURCE_CODE_PATTERN.fullmatch(get_format_suffix(path)):
        parts = parts[:-1]
    for depth, name in enumerate(parts, 1):
        words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()  # separates camelCase
        is_train = contains_word(words, TRAIN_NAMES)
        if is_train != contains_word(words, HELD_OUT_NAMES):
            yield root.joinpath(*parts[:depth]), "train" if is_train else "held_out"


def contains_word(text: str, pattern: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({pattern})(set|data)?(?![a-z])", text))


def sort_by_path_hash(root: Path, files: Iterable[Path]) -> list[Path]:
    """A deterministic shuffle, so that the first files are a random sample."""
    return sorted(files, key=lambda x: (zlib.crc32(os.fsencode(x.relative_to(root).as_posix())), x))


def is_media_or_binary(path: Path) -> bool:
    mime_type = mimetypes.guess_type(path)[0] or ""
    return mime_type.startswith(("image", "audio", "video", "font")) or path.suffix.lower() in BINARY_SUFFIXES


def get_file_size(path: Path) -> int:
    return path.stat().st_size


def sum_file_sizes(files: list[Path]) -> int:
    return sum(map(get_file_size, files))


def format_file_total(files: list[Path]) -> str:
    return f"{format_count(len(files), 'file')} ({format_bytes(sum_file_sizes(files))})"


def format_paths(root: Path, paths: list[Path], max_count: int = 8) -> str:
    names = ", ".join(path.relative_to(root).as_posix() for path in paths[:max_count])
    return f"{names} and {len(paths) - max_count:,} more" if len(paths) > max_count else names
