"""--track: a copy of log.jsonl for TensorBoard or Weights & Biases. Its failure stops no run."""

import math
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from config import Config
from support.files import write_text

EVENT_FILE_SUFFIX = ".nanohybrid"  # tells our files from other programs'


class Backend(NamedTuple):
    log_metrics: Callable[[int, dict], Any]
    close: Callable[[], Any]


def open_tensorboard(config: Config, directory: Path) -> Backend:
    from torch.utils.tensorboard import SummaryWriter

    for event_file in (directory / "tensorboard").glob(f"events.out.tfevents.*{EVENT_FILE_SUFFIX}"):
        event_file.unlink()
    writer = SummaryWriter(str(directory / "tensorboard"), flush_secs=10, filename_suffix=EVENT_FILE_SUFFIX)

    def log_metrics(step: int, metrics: dict) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return Backend(log_metrics, writer.close)


def open_wandb(config: Config, directory: Path) -> Backend:
    import wandb

    directory = directory.resolve()  # the wandb service process has its own working directory
    id_file = directory / "wandb_id.txt"
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex[:16])
    run_id = id_file.read_text().strip()
    for offline_run in (directory / "wandb").glob(f"offline-run-*-{run_id}"):  # cannot be resumed
        shutil.rmtree(offline_run)
    # `create_new` leaves any active run of the caller open.
    options: dict = dict(resume="allow", reinit="create_new", name=directory.name, dir=directory)
    run = wandb.init(id=run_id, config=asdict(config), **options)
    first_new_step = run.step  # online, the server already has the earlier steps

    def log_metrics(step: int, metrics: dict) -> None:
        if step >= first_new_step:
            run.log(metrics, step=step, commit=True)

    return Backend(log_metrics, run.finish)


class Tracker:
    """Sends the lines of the log to the backend of --track.

    A run that resumes sends its log again from step 1, so the curve has no gap and no overlap.
    """

    def __init__(self, config: Config, directory: Path, log: list[dict], enabled: bool):
        self.name = config.track
        self.backend: Backend | None = None
        if enabled and self.name:
            with self.disable_on_error():
                self.backend = (open_tensorboard if self.name == "tensorboard" else open_wandb)(config, directory)
        self.send_lines(log)

    def send_lines(self, lines: list[dict]) -> None:
        if self.backend:
            with self.disable_on_error():
                for line in lines:
                    by_source = {f"val_loss/{name}": x for name, x in line.get("val_loss_by_source", {}).items()}
                    metrics = {
                        k: x for k, x in (line | by_source).items() if isinstance(x, int | float) and math.isfinite(x)
                    }
                    self.backend.log_metrics(int(metrics.pop("step")), metrics)

    def close(self) -> None:
        if self.backend:
            with self.disable_on_error():
                self.backend.close()

    @contextmanager
    def disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.backend = None
            print(f"--track {self.name} failed, and training continues without it: {error!r}", file=sys.stderr)
