"""Listing and downloading the files of a dataset on the Hugging Face hub."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from config import UserError
from data import sources
from data.readers import TABLE_SUFFIXES, get_format_suffix
from support.files import get_cache_directory, hash_repr, hold_lock, read_json, write_json

REQUEST_TIMEOUT = 10  # seconds
RETRY_DELAYS = (1, 2, 4, 8, 15, 30, 60, 60, 120, 300)  # seconds, after a temporary error


def call_with_retries(request: Callable[[], Any], description: str, delays: Sequence[float]) -> Any:
    for delay in [*delays, None]:
        try:
            return request()
        except Exception as error:  # the library and its HTTP client share no base class
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            status = getattr(response, "status_code", 500)
            is_temporary = (status >= 500 or status in (408, 429)) and not getattr(error, "errno", None)
            reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
            if delay is None or not is_temporary:
                raise UserError(f"cannot load {description} from the Hugging Face hub ({reason})") from None
            print(f"{description}: {reason[:100]}; retrying in {delay} s", file=sys.stderr)
            time.sleep(delay)


def fetch_listing(repository: str, delays: Sequence[float] = ()) -> dict:
    """The dataset's latest revision, its subsets, and each file's size and content hash."""
    import huggingface_hub

    request = partial(huggingface_hub.dataset_info, repository, files_metadata=True, timeout=REQUEST_TIMEOUT)
    info = call_with_retries(request, repository, delays)
    files = {x.rfilename: (x.size, x.lfs.sha256 if x.lfs else x.blob_id) for x in info.siblings}
    return {"revision": info.sha, "subsets": (info.card_data or {}).get("configs") or [], "files": files}


@cache
def get_listing(repository: str) -> dict:
    """If the hub is unavailable, the last listing, whose files may be tokenized."""
    path = get_cache_directory() / f"listing-{hash_repr(repository, 16)}.json"
    with hold_lock(path.with_suffix(".lock")):
        try:
            write_json(path, fetch_listing(repository, () if path.exists() else RETRY_DELAYS[:4]))
        except UserError as error:
            if not path.exists():
                raise UserError(f"{error}; --data also takes a directory of its files") from None
        return read_json(path)


def list_split(dataset: sources.Dataset, split: str) -> list[tuple[str, int, str]]:
    """The URL, size and content hash of each file of a split, in reading order."""
    listing = get_listing(dataset.path)
    suffixes = (*TABLE_SUFFIXES, ".txt")
    paths = [path for path in map(Path, listing["files"]) if get_format_suffix(path) in suffixes]
    paths = [x for x in paths if not re.fullmatch(r"(dataset_infos?|config)\.json", x.name)]
    patterns = list_patterns(dataset, listing["subsets"]) if listing["subsets"] else {}
    if patterns:
        is_only_split = len(patterns) == 1 and split == "train"
        selected = next(iter(patterns.values())) if is_only_split else patterns.get(split, patterns.get(None, []))
        paths = [path for path in paths if any(map(path.full_match, selected))]
    else:
        paths = [path for path in paths if dataset.name in (None, *path.parts)]
    if not any(patterns):  # the file names give the splits
        names = sources.TRAIN_NAMES if split == "train" else split
        named_paths = [x for x in paths if sources.contains_word(x.as_posix().lower(), names)]
        paths = named_paths or (paths if split == "train" else [])
    if not paths:
        raise UserError(f"{dataset.path} has no text or table files in its {split} split")
    ordered_names = [path.as_posix() for path in sources.sort_by_path_hash(Path(), paths)]
    prefix = f"hf://{dataset.path}@{listing['revision']}"
    files = listing["files"]
    return [(f"{prefix}/{name}", files[name][0], files[name][1]) for name in ordered_names]


def list_patterns(dataset: sources.Dataset, subsets: list[dict]) -> dict:
    """Split → the globs that the dataset's card gives. Those without a split are under None."""
    by_name = {subset.get("config_name", "default"): subset for subset in subsets}
    defaults = [name for name, x in by_name.items() if x.get("default") or name == "default" or len(subsets) == 1]
    subset = by_name.get(dataset.name or next(iter(defaults), None))
    if subset is None:
        raise UserError(f"choose a subset of {dataset.path} with hf:OWNER/NAME:SUBSET, from {', '.join(by_name)}")

    def as_list(value: Any) -> list:
        return value if isinstance(value, list) else [value]

    patterns: dict = defaultdict(list)
    for entry in as_list(subset.get("data_files", "**")):
        entry = entry if isinstance(entry, dict) else {"split": None, "path": entry}
        patterns[entry["split"]] += [str(Path(subset.get("data_dir", ""), x)) for x in as_list(entry["path"])]
    return patterns


def download_file(url: str, directory: Path) -> Path:
    import huggingface_hub

    repository, _, location = url.removeprefix("hf://").partition("@")
    revision, _, name = location.partition("/")
    options: dict = dict(repo_type="dataset", revision=revision, local_dir=directory)
    request = partial(huggingface_hub.hf_hub_download, repository, name, **options)
    return Path(call_with_retries(request, f"{repository}/{name}", RETRY_DELAYS))
