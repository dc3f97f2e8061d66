"""What identifies a stored result: its settings, the hash of its tokens, and its source hashes.

The source hashes cover every Python file of the core and of one run, and every other loaded module
that is not a library's. Changes to objects in memory cannot be seen, which is why a call from
Python never reuses a default directory.
"""

import ast
import inspect
import os
import re
import sys
import sysconfig
from functools import cache
from pathlib import Path

from config import Config, UserError, get_non_default_settings, get_settings
from support.files import hash_repr

ROOT = Path(__file__).resolve().parent.parent
RUN_MODULES = """config model layers param roles optim scan trainer batches parallel sharding
ops extra_layers train sample training data support""".split()
TOOL_MODULES = """analyze bench evaluate export probe sweep tune
analysis benchmarks interop probes sweeps __main__""".split()
NAMED_TOKENIZERS = ("bytes", "gpt2-4k", "gpt2", "cl100k_base", "gpt-neox")

initial_hashes: dict[Path, str] = {}  # of each file when this process first read it
adopted_hashes: dict[str, str] = {}  # in a worker: those of the command that started it


def get_run_identity(config: Config, data_hash: str) -> dict:
    """The settings, with the tokens' hash instead of every path: content identifies a corpus."""
    paths = {"data": data_hash, "val_data": None}
    if config.tokenizer not in NAMED_TOKENIZERS:
        paths["tokenizer"] = "a file"
    return get_settings(config) | paths


def format_run_name(config: Config, data_hash: str | None = None, weights_hash: str | None = None) -> str:
    """A run's default directory name. Its hash omits defaults, so a new setting renames no run."""
    settings = get_run_identity(config, data_hash) if data_hash and config.data != "builtin" else get_settings(config)
    hashed_items = sorted(get_non_default_settings(settings).items())
    if weights_hash:
        hashed_items.append(("origin", weights_hash))
    prefix = f"{config.arch[:16]}-w{config.width}-d{config.depth}-{config.scheme}-lr{config.lr:g}"
    return re.sub(r"[^\w.+-]", "_", prefix) + "-" + hash_repr(hashed_items)


def describe_text(config: Config) -> dict:
    """What selects a run's tokens: --data as given and as an absolute path, and how it is read."""
    recall_length = config.seq_len if config.data == "recall" else None
    options = [config.tokenizer, config.max_tokens, config.text_field, resolve_path(config.val_data), recall_length]
    return {"spelt": config.data, "path": resolve_path(config.data), "how": options}


def is_same_text_source(first: dict, second: dict) -> bool:
    """Whether two results of `describe_text` name the same files and read them in the same way."""
    return (first["spelt"] == second["spelt"] or first["path"] == second["path"]) and first["how"] == second["how"]


def resolve_path(data: str | None) -> str | None:
    """A name such as `builtin`, or a mixture, is returned unchanged."""
    return str(Path(data).expanduser().resolve()) if data and Path(data).expanduser().exists() else data


@cache
def hash_syntax(source: bytes | str) -> str:
    """Comments, docstrings and formatting change nothing.

    The hash is the same in a checkout and in the installed package, whose imports start with
    `nanohybrid`.
    """
    tree = ast.parse(source)
    for node in ast.walk(tree):
        is_scope = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_scope and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    text = re.sub(r"from nanohybrid (?=import )|(?<=from )nanohybrid\.", "", ast.unparse(tree))
    return hash_repr(text, 16)


def list_loaded_files() -> dict[str, Path]:
    """Name → path, for each loaded module that is not a library's."""
    paths = {}
    for module in filter(inspect.ismodule, list(sys.modules.values())):
        name = str(vars(module).get("__name__"))
        package = sys.modules.get(name.partition(".")[0], module)  # torch generates modules
        file = vars(module).get("__file__") or ""
        package_file = vars(package).get("__file__") or file
        if not file.endswith(".py") or (name.partition(".")[0] != "nanohybrid" and is_library(package_file)):
            continue
        path = Path(file).resolve()
        if path.is_relative_to(ROOT):
            paths[path.relative_to(ROOT).as_posix()] = path
        elif path.exists() and not name.startswith("nanohybrid"):
            is_script = name in ("__main__", "__mp_main__")
            paths[path.name if is_script else f"{name.replace('.', '/')}.py"] = path
    return paths


@cache
def is_library(file: str) -> bool:
    """Whether it belongs to Python, or is in a directory that packages are installed into."""
    directories = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), *filter(has_packages, sys.path)]
    return file.startswith(tuple(os.path.join(directory, "") for directory in directories))


@cache
def has_packages(directory: str) -> bool:
    return Path(directory).resolve() not in (ROOT, Path.cwd()) and any(Path(directory).glob("*.dist-info"))


def list_source_files() -> dict[str, Path]:
    paths = [path for name in RUN_MODULES for path in (*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py"))]
    return {path.relative_to(ROOT).as_posix(): path for path in paths} | list_loaded_files()


def read_initial_hashes() -> dict[str, str]:
    paths = list_source_files()
    for path in set(paths.values()) - initial_hashes.keys():
        initial_hashes[path] = hash_syntax(path.read_bytes())
    return {name: initial_hashes[paths[name]] for name in sorted(paths)}


def get_source_hashes() -> dict[str, str]:
    """File name → hash. Raises if a file has changed on disk: either version may be running."""
    if adopted_hashes:
        return adopted_hashes
    hashes = read_initial_hashes()
    for name, path in list_source_files().items():
        if hash_syntax(path.read_bytes()) != hashes[name]:
            raise UserError(f"{name} was edited after this process loaded it: restart Python")
    return hashes


def adopt_source_hashes(expected: dict[str, str]) -> None:
    """In a worker. An edit during a sweep is an error only for a file not yet imported."""
    hashes = read_initial_hashes()
    loaded_files = list_loaded_files()
    for name, path in list_source_files().items():
        actual = hashes[name] if name in loaded_files else hash_syntax(path.read_bytes())
        if actual != expected.get(name, actual):
            raise UserError(f"{name} was edited after the sweep started")
    adopted_hashes.update(expected)


def hash_importable_file(name: str) -> str | None:
    paths = (Path(directory, name) for directory in (str(ROOT), *sys.path))
    return next((hash_syntax(path.read_bytes()) for path in paths if path.is_file()), None)


def list_changed_files(stored: dict[str, str], current: dict[str, str]) -> list[str]:
    """Commands load different tools, so a tool's file is compared only if both sides loaded it."""
    one_sided = [x for x in stored.keys() ^ current.keys() if Path(x).parts[0].removesuffix(".py") not in TOOL_MODULES]
    edited = [name for name in stored.keys() & current.keys() if stored[name] != current[name]]
    return sorted(edited) + sorted(one_sided)


read_initial_hashes()
