"""Export a run as a transformers directory: weights, config, tokenizer and model card.

The directory is reloaded and compared with the trained model before it gets its final name.
"""

from pathlib import Path

from support import cli

parser = cli.Parser("export", __doc__)
parser.add_argument("run", type=Path, help="the run directory")
parser.add_argument("output_directory", type=Path, help="a new or empty directory")
parser.add_settings("allow_code_change")
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate

import importlib.util
import os
import shutil
import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from config import UserError
from support.cli import handle_stop_signals
from support.directories import read_result
from support.files import hold_lock
from training.checkpoint import load_model


def export(run: str | os.PathLike, folder: str | os.PathLike, allow_code_change: bool = False) -> str:
    """Export the run directory `run` to `folder`. Returns the name of the exported class."""
    run_directory = Path(run).expanduser()
    output_directory = Path(folder).expanduser().resolve()
    if not importlib.util.find_spec("transformers"):
        raise UserError("export requires transformers: pip install transformers")
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise UserError(f"{output_directory} is not empty: delete it, or choose another output directory")
    model = load_model(run_directory, device="cpu", allow_code_change=allow_code_change)

    from interop import writer  # slow to import, so the arguments are validated first

    with create_directory_atomically(output_directory) as staging_directory:
        exported_config = writer.write_model(model, staging_directory)
        card = writer.format_model_card(model, read_result(run_directory), exported_config)
        (staging_directory / "README.md").write_text(card, encoding="utf-8")
    return exported_config.architectures[0]


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, and rename it on success. A retry removes a stale one."""
    temporary_directory = directory.with_name(f".{directory.name}.partial")
    staging_directory = temporary_directory / "model"
    with hold_lock(temporary_directory / ".lock", wait=False):
        try:
            shutil.rmtree(staging_directory, ignore_errors=True)
            yield staging_directory
            if directory.exists():
                directory.rmdir()
            staging_directory.rename(directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def main(flags: Namespace) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with handle_stop_signals(signal.default_int_handler):  # so that SIGTERM also cleans up
        class_name = export(flags.run, flags.output_directory, **cli.get_given_settings(flags))
    print(f"{flags.output_directory}: exported as {class_name}. Its README.md shows how to load it")


if __name__ == "__main__":
    cli.run_command(main, flags)
