"""Command-line handling: flags generated from Config, and one-line error messages.

Nothing slow is imported here. Each command parses its flags before it imports torch, so --help is instant.
"""

import argparse
import difflib
import io
import os
import re
import signal
import sys
from argparse import SUPPRESS, Namespace
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn

from config import RECIPES, Config, UserError, format_flag, parse_annotation

# By default OpenMP's idle threads spin, which makes a step many times slower while another process needs a core.
# OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


class StoreOnce(argparse.Action):
    """Reject a repeated flag. By default, argparse keeps only the last value."""

    def __call__(self, parser: Any, flags: Namespace, value: Any, flag: str | None = None) -> None:
        if self.dest in flags:
            parser.error(
                f"{flag} is given twice: pass a directory, a glob such as 'text/*.md', or a mixture: 'a=0.7,b=0.3'"
            )
        setattr(flags, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None):
        first_paragraph = (description or "").split("\n\n")[0]
        super().__init__(prog=f"{command}.py", description=first_paragraph, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")

    def add_option(self, name: str, value_type: Callable, metavar: str, help: str, **options: Any) -> None:
        self.add_argument(name, type=value_type, metavar=metavar, help=help, **options)

    def add_switch(self, name: str, help: str, **options: Any) -> None:
        self.add_argument(name, action="store_true", help=help, **options)

    def add_settings(
        self, *field_names: str, multiple_values: bool = False, recipe: str = "paper", list_names: Sequence[str] = ()
    ) -> None:
        """A flag for each field of Config, or for those named. Omitted flags are absent from the result."""
        for config_field in fields(Config):
            if field_names and config_field.name not in field_names:
                continue
            value_type, choices = parse_annotation(config_field.type)
            options: dict = {"nargs": "+" if multiple_values or config_field.name in list_names else None}
            if value_type is bool:  # --zoh, or --zoh false
                options = {"nargs": "*"} if multiple_values else {"nargs": "?", "const": True}
            if config_field.name in ("data", "val_data"):
                options["action"] = StoreOnce
            parse_value = {int: parse_int, bool: parse_bool}.get(value_type, value_type)
            metavar = "|".join(map(str, choices)) or {bool: "true|false", int: "N", float: "X", str: "TEXT"}[value_type]
            help = config_field.metadata.get("help", "")
            default = recipe if config_field.name == "recipe" else format_default(config_field)
            if default:
                help += f" (default: {default})"
            help = help.replace("%", "%%")  # argparse treats the help text as a format string
            self.add_option(format_flag(config_field.name), parse_value, metavar, help, default=SUPPRESS, **options)

    def add_grid(self) -> None:
        """Add the flags that sweep.py and probe.py share."""
        self.add_argument("file", nargs="?", type=Path, help="an experiment's TOML file; flags after it override it")
        self.add_switch("--laptop", "shrink the experiment to laptop size, on the built-in text")
        self.add_switch("--dry-run", "list the runs, and exit")
        self.add_option("--workers", parse_positive_int, "N", "concurrent runs (default: 1 per core, up to 4 per GPU)")
        self.add_settings(multiple_values=True)

    def parse_flags(self, arguments: Sequence[str] | None = None) -> Namespace:
        """Parse `arguments`, or by default the command line."""
        if arguments is None:
            # Until `run_command` starts there is nothing to save, so Ctrl-C exits without a traceback.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's default encoding cannot encode η
                sys.stdout.reconfigure(encoding="utf-8")
        flags, unknown_flags = self.parse_known_args(arguments)
        if unknown_flags:
            known_flags = re.findall(r"--[a-z][\w-]+", self.format_usage())
            close_matches = difflib.get_close_matches(unknown_flags[0], known_flags, 1)
            hint = f"did you mean {close_matches[0]}?" if close_matches else "see --help"
            self.error(f"{self.prog} does not take {unknown_flags[0]}: {hint}")
        return flags


def format_default(config_field: Field) -> str:
    """A setting's default, for --help and the reference. Empty where the help text has to explain it."""
    paper, fast = (RECIPES[recipe].get(config_field.name, config_field.default) for recipe in ("paper", "fast"))
    paper_text = "" if paper is None else str(paper).lower()
    return paper_text if fast == paper else f"{paper_text or 'none'}; fast: {str(fast).lower()}"


def parse_bool(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def parse_int(text: str) -> int:
    """Accepts 5e8 as well as 500000000."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(text) if text.isdigit() else int(float(text))


def parse_positive_int(text: str) -> int:
    if parse_int(text) < 1:
        raise ValueError(text)
    return parse_int(text)


def get_settings(flags: Namespace) -> dict:
    """The fields of Config that were given."""
    return {field.name: getattr(flags, field.name) for field in fields(Config) if field.name in flags}


def run_command(main: Callable[[Namespace], Any], flags: Namespace) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        main(flags)
    except KeyboardInterrupt as interrupt:
        print(f"\n{str(interrupt) or 'stopped'}", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        message = format_user_error(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")


def format_user_error(error: BaseException) -> str | None:
    """A one-line message for an error that the user can fix, or None for a bug, which keeps its traceback."""
    text = " ".join(str(error).split())
    if isinstance(error, UserError):
        return text
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return "out of memory: lower --micro-batch, or add --recompute"
    if "no kernel image is available" in text:
        return "this build of torch has no kernels for this GPU: install one that does, or pass --device cpu"
    return text if isinstance(error, OSError) else None
