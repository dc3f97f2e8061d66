"""Command-line handling: flags generated from Config, one-line errors, and stop signals.

Nothing slow is imported here. A command parses its flags before it imports torch.
"""

import argparse
import difflib
import io
import os
import re
import signal
import sys
import threading
from argparse import SUPPRESS, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn

from config import RECIPES, Config, UserError, format_flag, parse_annotation

# OpenMP's idle threads spin by default, which is very slow while another process needs a core.
# OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

COMMON_SETTINGS = "recipe arch width depth lr steps batch_size seq_len data tokenizer out".split()
HEADINGS = {
    "common": "common settings",
    "model": "the model",
    "training": "the scheme and the optimizer",
    "data": "the data",
    "execution": "execution (these change the result only by rounding)",
    "ablation": "the papers' ablations",
}
METAVARS = {bool: "true|false", int: "N", float: "X", str: "TEXT"}
is_command = False  # whether a command line is running, as opposed to a call from Python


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
        self, *names: str, multiple_values: bool = False, recipe: str = "paper", list_names: Sequence[str] = ()
    ) -> None:
        """A flag for each field of Config, or for those named. Omitted flags get no attribute."""
        groups = {kind: self.add_argument_group(heading) for kind, heading in HEADINGS.items()}
        own_names = {x for action in self._actions for x in (action.dest, *action.option_strings)}
        for config_field in fields(Config):
            name = config_field.name
            if names and name not in names:
                continue
            if own_names & {name, format_flag(name)}:
                self.error(f"the setting {name} in config.py has the name of an argument of {self.prog}: rename it")
            value_type, choices = parse_annotation(config_field.type)
            options: dict = {"nargs": "+" if multiple_values or name in list_names else None}
            if value_type is bool:  # --zoh, or --zoh false
                options = {"nargs": "*"} if multiple_values else {"nargs": "?", "const": True}
            if name in ("data", "val_data"):
                options["action"] = StoreOnce
            options["type"] = {int: parse_int, bool: parse_bool}.get(value_type, value_type)
            options["metavar"] = "|".join(map(str, choices)) or METAVARS[value_type]
            help = config_field.metadata.get("help", "")
            default = recipe if name == "recipe" else format_default(config_field)
            if default:
                help += f" (default: {default})"
            options["help"] = help.replace("%", "%%")  # argparse treats it as a format string
            kind = "common" if name in COMMON_SETTINGS else config_field.metadata.get("kind", "model")
            groups[kind].add_argument(format_flag(name), default=SUPPRESS, **options)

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
            # Until `run_command` starts there is nothing to save, so Ctrl-C just exits.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe's encoding has no η
                sys.stdout.reconfigure(encoding="utf-8")
        flags, unknown_flags = self.parse_known_args(arguments)
        if unknown_flags:
            known_flags = re.findall(r"--[a-z][\w-]+", self.format_usage())
            close_matches = difflib.get_close_matches(unknown_flags[0], known_flags, 1)
            hint = f"did you mean {close_matches[0]}?" if close_matches else "see --help"
            self.error(f"{self.prog} does not take {unknown_flags[0]}: {hint}")
        return flags


def format_default(config_field: Field) -> str:
    """A setting's default, for --help. Empty if its help explains it."""
    paper, fast = (RECIPES[recipe].get(config_field.name, config_field.default) for recipe in ("paper", "fast"))
    paper_text = "" if paper is None else str(paper).lower() if type(paper) is bool else str(paper)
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


def get_given_settings(flags: Namespace) -> dict:
    """The fields of Config that were given."""
    return {x.name: getattr(flags, x.name) for x in fields(Config) if x.name in flags}


def run_command(main: Callable[[Namespace], Any], flags: Namespace) -> None:
    global is_command
    is_command = True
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
    finally:
        is_command = False


def format_user_error(error: BaseException) -> str | None:
    """A one-line message for an error that the user can fix. None for a bug."""
    text = " ".join(str(error).split())
    if isinstance(error, UserError):
        return text
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return "out of memory: lower --micro-batch, or add --recompute"
    if "no kernel image is available" in text:
        return "this build of torch has no kernels for this GPU: install one that does, or pass --device cpu"
    return text if isinstance(error, OSError) else None


@contextmanager
def handle_stop_signals(handler: Any) -> Iterator[None]:
    """SIGINT comes from Ctrl-C, SIGTERM from a job scheduler, and SIGHUP from a closed terminal."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signals.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # only it can set handlers
        signals = []
    previous_handlers = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Collect signals in a list, so that the step can finish. The third SIGINT raises."""
    received_signals: list[int] = []

    def record_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        if received_signals.count(signal.SIGINT) >= 3:  # under a launcher, one Ctrl-C can send two
            raise KeyboardInterrupt

    with handle_stop_signals(record_signal):
        yield received_signals
