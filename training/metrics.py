"""A run's metrics: its log, its progress bar, the divergence rule, and when to stop or save."""

import math
import statistics
import sys
import time
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

import data
import parallel
from config import DIVERGED_LOSS
from model import Model
from optim import get_cooldown_steps, get_scheduled_lr
from support.cli import defer_stop_signals
from support.directories import CHECKPOINT_NAME, record_late_imports
from support.files import to_json, write_text
from trainer import compute_val_loss
from training import hardware
from training.checkpoint import save_checkpoint
from training.flops import count_sampled_classes, count_step_flops, count_token_flops
from training.resolve import parse_forecast
from training.run import Run
from training.tracking import Tracker

DIVERGENCE_STEP_COUNT = 50  # this many steps in a row above DIVERGED_LOSS stop a run
FORECAST_ERROR = 0.01  # of the loss, at the edge of a nominal 90% interval
FORECAST_DECREASE_ERROR = 0.15  # and this fraction of the decrease that is still expected


class Metrics:
    """Each loss stays on the device until `flush_pending`, so logging rarely waits for the GPU."""

    def __init__(self, run: Run, state: dict):
        config = self.config = run.config
        self.run = run
        self.log: list[dict] = state.get("log", [])
        self.throughputs: list[float] = state.get("speeds", [])  # tokens per second
        self.pending: list[dict[str, Tensor]] = []
        self.written_count = min(len(self.log), config.steps - 1)  # the last line awaits val_loss
        self.signals: list[int] = []
        self.module_count = 0
        self.diverged = False
        self.interrupted = False
        self.is_save_due = False

        self.interval_start = self.last_save_time = time.perf_counter()
        self.start_time = self.interval_start - state.get("seconds", 0)
        has_branch = config.schedule == "wsd" and run.keep_checkpoint  # a checkpoint for --extend
        self.branch_step = config.steps - get_cooldown_steps(config) if has_branch else None
        flops_per_flush = 10**14 if config.device == "cuda" else 5 * 10**9  # about 0.1 s
        self.flush_interval = max(1, min(10, flops_per_flush // count_step_flops(config)))
        self.sampled_class_count = count_sampled_classes(config)
        self.expected_losses = parse_forecast(config)
        self.progress_bar: tqdm | None = None
        gpu = hardware.identify_gpu() if config.device == "cuda" and config.dtype == "bfloat16" else None
        peak_flops = gpu and gpu.peak_flops * parallel.get_world_size()
        self.peak_tokens_per_s = peak_flops and peak_flops / count_token_flops(config)  # at MFU 1

    def __enter__(self) -> Self:
        written_lines = self.log[: self.written_count]
        is_rank0 = parallel.get_rank() == 0
        if is_rank0:  # discard the lines after the checkpoint: those steps are about to be repeated
            write_text(self.run.directory / "log.jsonl", format_json_lines(written_lines))
        self.tracker = Tracker(self.config, self.run.directory, written_lines, enabled=is_rank0)
        self.exit_stack = ExitStack()
        self.signals = self.exit_stack.enter_context(defer_stop_signals())
        self.exit_stack.callback(self.tracker.close)
        return self

    def __exit__(self, exception_type: Any, *_: Any) -> None:
        self.exit_stack.close()
        if self.signals and exception_type is None:
            raise KeyboardInterrupt("interrupted during the last step: the run finished, and its result is saved")

    @property
    def step(self) -> int:
        return len(self.log) + len(self.pending)

    @property
    def has_pending_metrics(self) -> bool:
        return bool(self.pending)

    @property
    def is_validation_due(self) -> bool:
        return self.step % self.config.eval_every == 0 or self.step in self.expected_losses

    def add_step(self, step_metrics: dict[str, Tensor]) -> None:
        self.pending.append(step_metrics)
        is_periodic = self.step % self.flush_interval == 0 or self.is_validation_due
        # Several ranks must flush at the same step.
        is_signaled = self.signals and parallel.get_world_size() == 1
        if is_periodic or is_signaled or self.step in (self.branch_step, self.config.steps):
            self.flush_pending()

    def add_validation(self, model: Model) -> None:
        """A mixture's loss is the weighted mean of its sources' losses."""
        components = data.list_val_components(self.run.corpus, self.config)
        losses = {x.name: compute_val_loss(model, self.config, x.corpus) for x in components}
        self.log[-1]["val_loss"] = sum(x.weight * losses[x.name] for x in components)
        if self.run.corpus.components and not self.config.val_data:
            self.log[-1]["val_loss_by_source"] = losses
        if self.step in self.expected_losses and self.step < self.config.steps:
            # The rest of the run is expected to lower the loss by the same factor as in its proxy.
            factor = self.expected_losses[self.config.steps] / self.expected_losses[self.step]
            forecast = factor * self.log[-1]["val_loss"]
            error = FORECAST_ERROR + FORECAST_DECREASE_ERROR * abs(math.log(factor))
            self.log[-1]["forecast"] = forecast
            self.log[-1]["forecast_range"] = [forecast * (1 - error), forecast * (1 + error)]

    def flush_pending(self) -> None:
        """Move the pending steps into the log. All ranks get the same values, and decide alike."""
        steps = self.pending
        self.pending = []
        is_save_due = time.perf_counter() - self.last_save_time >= self.config.save_every
        if parallel.get_rank() > 0:  # every rank has the whole norm, and its share of the others
            steps = [metrics | {"grad_norm": torch.zeros_like(metrics["loss"])} for metrics in steps]
        values = torch.stack([value for metrics in steps for value in metrics.values()])
        flags = values.new_tensor([len(self.signals), is_save_due])
        *totals, signal_count, save_count = parallel.all_reduce_sum(torch.cat([values, flags])).tolist()
        self.interrupted = signal_count > 0
        self.is_save_due = self.interrupted or save_count > 0
        interval_seconds = time.perf_counter() - self.interval_start
        self.throughputs.append(len(steps) * self.config.tokens_per_step / interval_seconds)

        for metrics in steps:
            step = len(self.log) + 1
            line = {"step": step} | {name: totals.pop(0) for name in metrics}
            if self.sampled_class_count:  # marks `loss` as an estimate
                line["sampled_classes"] = self.sampled_class_count
            line["lr"] = get_scheduled_lr(step - 1, self.config)
            line["tokens"] = step * self.config.tokens_per_step
            line["seconds"] = self.get_elapsed_seconds()
            line["tokens_per_s"] = round(self.throughputs[-1], 1)
            if self.peak_tokens_per_s:
                line["mfu"] = round(self.throughputs[-1] / self.peak_tokens_per_s, 4)
            self.log.append(line)
            if has_diverged(self.log):
                self.diverged = True
                break

    def write_log(self) -> None:
        lines = self.log[self.written_count :]
        if parallel.get_rank() == 0:
            if len(sys.modules) != self.module_count:
                self.module_count = len(sys.modules)
                record_late_imports(self.run.directory)
            with open(self.run.directory / "log.jsonl", "a") as file:
                file.write(format_json_lines(lines))
        self.tracker.send_lines(lines)
        self.written_count = len(self.log)
        self.update_progress_bar()
        self.interval_start = time.perf_counter()

    def update_progress_bar(self) -> None:
        if self.progress_bar is None:  # late, so that compiling does not distort the ETA
            interval = 0.1 if sys.stderr.isatty() else 5
            options: dict = dict(unit="step", disable=self.run.quiet, dynamic_ncols=True, mininterval=interval)
            self.progress_bar = tqdm(total=self.config.steps, initial=self.step, **options)
            self.exit_stack.callback(self.progress_bar.close)
        loss_name = "estimated loss" if self.sampled_class_count else "loss"
        status = f"{loss_name} {self.log[-1]['loss']:.3f}, {self.throughputs[-1]:,.0f} tokens/s"
        if "mfu" in self.log[-1]:
            status += f", MFU {self.log[-1]['mfu']:.0%}"
        lines = [self.log[step - 1] for step in self.expected_losses if step <= min(self.step, self.config.steps - 1)]
        if lines and "forecast" in lines[-1]:
            status += ", forecast {forecast:.3f} [{forecast_range[0]:.3f}, {forecast_range[1]:.3f}]".format(**lines[-1])
        elif self.expected_losses:
            status += f", forecast {self.expected_losses[self.config.steps]:.3f} from the proxies"
        self.progress_bar.set_postfix_str(status, refresh=False)
        self.progress_bar.update(self.step - self.progress_bar.n)

    def get_elapsed_seconds(self) -> float:
        return round(time.perf_counter() - self.start_time, 3)

    def save_checkpoint(self, name: str, model: Model, optimizers: list[Optimizer]) -> None:
        seconds = self.get_elapsed_seconds()
        progress = {"step": self.step, "log": self.log, "speeds": self.throughputs[-100:], "seconds": seconds}
        save_checkpoint(self.run.directory / name, model, optimizers, progress)
        if name == CHECKPOINT_NAME:
            self.last_save_time = time.perf_counter()

    def build_result(self) -> dict:
        losses = [line["loss"] for line in self.log]
        result = summarize_losses(losses, self.log[-1].get("val_loss", math.nan), self.config.steps)
        tokens_per_s = statistics.median_high(self.throughputs)  # the median excludes compilation
        if self.peak_tokens_per_s:
            result["mfu"] = tokens_per_s / self.peak_tokens_per_s
        if result["status"] == "done" and "val_loss_by_source" in self.log[-1]:
            result["val_loss_by_source"] = self.log[-1]["val_loss_by_source"]
        return result | {"tokens_per_s": tokens_per_s, "seconds": self.get_elapsed_seconds()}


def format_json_lines(log: list[dict]) -> str:
    return "".join(to_json(line) + "\n" for line in log)


def has_diverged(log: list[dict]) -> bool:
    last_line = log[-1]
    # If a norm's squares overflow, its output is 0: the loss is ln(vocab_size), with no gradient.
    if not math.isfinite(last_line["loss"]) or (last_line["grad_norm"] == 0 and last_line["loss"] > 1):
        return True
    recent_lines = log[-DIVERGENCE_STEP_COUNT:]
    return len(log) >= DIVERGENCE_STEP_COUNT and all(x["loss"] > DIVERGED_LOSS for x in recent_lines)


def summarize_losses(losses: list[float], val_loss: float, planned_steps: int) -> dict:
    """A run's status and losses. `train_loss` is the mean over the last 5% of `planned_steps`."""
    train_loss = statistics.fmean(losses[-max(1, round(0.05 * planned_steps)) :])
    if train_loss <= DIVERGED_LOSS and math.isfinite(val_loss):
        return {"status": "done", "train_loss": train_loss, "val_loss": val_loss, "steps": len(losses)}
    return {"status": "diverged", "train_loss": None, "val_loss": None, "steps": len(losses)}
