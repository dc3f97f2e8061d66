"""Starting and finishing a run: its config, its corpus, its locked directory and its result."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

import numpy as np

import data
import parallel
from batches import Corpus, list_components
from config import Config, UserError, config_from_record
from data import tokens
from data.loading import require_unseen_validation
from data.sources import parse_mixture
from ops.layout import KERNEL_DEVICES
from support.directories import (
    CHECKPOINT_NAME,
    Output,
    open_run_directory,
    read_log,
    read_result,
    read_run_record,
    update_source,
    write_record,
    write_result,
)
from support.files import get_cache_directory, read_json, write_json, write_text
from training.checkpoint import read_checkpoint, remove_unused_shards
from training.flops import (
    build_meta_model,
    count_model_size,
    count_parameters,
    count_sampled_classes,
    count_step_flops,
)
from training.hardware import describe_hardware
from training.resolve import fill_derived_settings, resolve_config
from training.tracking import Tracker


@dataclass
class Run:
    config: Config
    corpus: Corpus
    origin: dict | None = None  # the run that --extend or --init-from names
    directory: Path = Path()
    quiet: bool = True
    keep_checkpoint: bool = True
    result: dict = field(default_factory=dict)  # empty until the run has ended
    bits_per_nat: float = 0.0  # converts val_loss to bits per byte

    def log(self, *lines: str) -> None:
        if lines and not self.quiet:
            print(*lines, sep="\n", flush=True)


def read_previous_record(config: Config, origin: dict | None) -> dict | None:
    """The record whose tokens the run continues on: its own under --out, or else its parent's."""
    record = read_run_record(Path(config.out).expanduser()) if config.out else None
    return record or (read_run_record(Path(origin["run"])) if origin else None)


def read_parent_record(origin: dict | None) -> dict | None:
    return read_run_record(Path(origin["run"])) if origin and origin["kind"] == "extend" else None


@contextmanager
def open_run(
    requested: Config, config: Config, corpus: Corpus, origin: dict | None, quiet: bool, keep_checkpoint: bool
) -> Iterator[Run]:
    """The run, with its directory locked and config.json written. Rank 0 decides for all."""
    with ExitStack() as exit_stack:

        def prepare_directory() -> Output:
            data_phase = plan_data_phase(config, corpus, origin)
            parent_hashes = origin.get("corpora", [origin["data_hash"]]) if origin else []
            warnings = require_unseen_validation(config, corpus, parent_hashes)
            lookup_config = replace(config, dtype=requested.dtype)  # `auto` matches any dtype
            output = exit_stack.enter_context(open_run_directory(lookup_config, corpus.hash, origin))
            resolved = resolve_config(requested, output.record) if output.record else config
            output = update_record(output, resolved, corpus, origin, data_phase)
            return output._replace(messages=output.messages + warnings)

        directory, record, _, messages = parallel.broadcast_from_rank0(prepare_directory)
        if corpus.hash != record["data_hash"]:
            raise UserError(f"--data {config.data} differs between the nodes")
        run = Run(config, corpus, origin, directory, quiet or parallel.get_rank() > 0, keep_checkpoint)
        run.log(*messages)
        run.result = parallel.broadcast_from_rank0(lambda: read_result(directory))
        is_stored = bool(run.result)
        if is_stored:
            reuse_result(run)
        else:
            run.config = config_from_record(record)
            run.corpus = data.read_for_run(corpus, run.config, record["data_phase"])
            # This may download a vocabulary, so it precedes the training.
            run.bits_per_nat = data.compute_bits_per_byte(1.0, run.corpus, run.config)
            run.log(*describe_run(run))
        yield run
    run.log(describe_result(run, is_stored))


def plan_data_phase(config: Config, corpus: Corpus, origin: dict | None) -> dict:
    """An extension continues its parent's mixture, or starts one where it left each source."""
    parent = read_parent_record(origin)
    if origin is None or parent is None:
        return data.build_phase_record(corpus)
    if corpus.hash == origin["data_hash"]:
        return parent["data_phase"]
    is_mixture = parse_mixture(config.data) or len(parent["data_phase"]["weights"]) > 1
    if config.data == parent["data"] or not is_mixture:
        raise UserError(
            f"--data {config.data} is not the text that {origin['run']} trained on: use --init-from, "
            "or to keep the optimizer's state, give the new text as a mixture: 'PATH=1'"
        )
    return data.build_phase_record(corpus, parent["data_phase"], origin["step"] * config.batch_size)


def update_record(output: Output, config: Config, corpus: Corpus, origin: dict | None, data_phase: dict) -> Output:
    """Write config.json. A finished run keeps its own, which names the code that trained it."""
    directory, record, source, messages = output
    if record and read_result(directory):
        return output
    parent = read_parent_record(origin)
    if origin and parent and not record:
        source, messages = update_source(Path(origin["run"]), parent)
    extra = {"hardware": describe_hardware(config.device), "origin": origin, "data_phase": data_phase}
    extra |= {key: x for key, x in (parent or {}).items() if key == "data_python"}
    extra |= {key: x for key, x in (record or {}).items() if key in ("data_python", "version", "data_phase", "script")}
    write_record(directory, config, corpus.hash, source, val_split=corpus.val_split, **extra)
    if tokens.is_custom(config.tokenizer):
        write_text(directory / "tokenizer.json", tokens.read_tokenizer_json(config.tokenizer))
        if not record and (template := tokens.read_chat_template(config.tokenizer)):  # for an export
            write_text(directory / tokens.TEMPLATE_NAME, template)
    return Output(directory, read_run_record(directory), source, messages)


def halve_micro_batch(run: Run, error: Exception) -> bool:
    """After a GPU ran out of memory. Returns whether the run can restart from its checkpoint."""
    # The ranks' collectives still match only if they all failed at the same allocation.
    allocation = str(error).partition(". GPU")[0], traceback.format_tb(error.__traceback__)
    if run.config.micro_batch == 1 or not parallel.is_same_on_all_ranks(allocation):
        return False
    run.config = replace(run.config, micro_batch=run.config.micro_batch // 2)
    run.log(f"out of GPU memory: retrying with --micro-batch {run.config.micro_batch}")
    if parallel.get_rank() == 0:
        path = run.directory / "config.json"
        write_json(path, read_json(path) | {"micro_batch": run.config.micro_batch})
    return True


def reuse_result(run: Run) -> None:
    """For a finished run: raise if a requested checkpoint is missing, and send --track its log."""
    run.result = count_totals(run.config, run.result["steps"]) | run.result
    if parallel.get_rank() > 0:
        return
    if run.keep_checkpoint and run.result["status"] == "done":
        try:
            read_checkpoint(run.directory / CHECKPOINT_NAME, verify_checksums=False)
        except UserError:
            raise UserError(
                f"{run.directory} finished with val_loss {run.result['val_loss']:.4f}, but its {CHECKPOINT_NAME} is "
                "missing or incomplete: to train it again, delete the directory or choose another --out"
            ) from None
    if run.config.track:
        Tracker(run.config, run.directory, read_log(run.directory), enabled=True).close()


def count_totals(config: Config, step_count: int) -> dict:
    return {"tokens": config.tokens_per_step * step_count, "flops": count_step_flops(config) * step_count}


def finish_run(run: Run, result: dict) -> None:
    """Complete `result`, and write result.json and loss.png."""
    config = run.config
    result["bits_per_byte"] = result["val_loss"] * run.bits_per_nat if result["status"] == "done" else None
    result["parameters"] = count_parameters(build_meta_model(config))
    result["model_size"] = count_model_size(build_meta_model(config))
    result |= count_totals(config, result["steps"])
    result["epochs"] = data.count_epochs(run.corpus, config)
    if run.corpus.components:
        result["epochs_by_source"] = data.count_epochs_by_source(run.corpus, config)
    run.result = parallel.broadcast_from_rank0(lambda: write_result(run.directory, result))
    if parallel.get_rank() == 0 and not run.keep_checkpoint:
        (run.directory / CHECKPOINT_NAME).unlink(missing_ok=True)
        remove_unused_shards(run.directory)
    if not run.quiet:
        plot_losses(read_log(run.directory), run.directory / "loss.png")


def describe_run(run: Run) -> list[str]:
    config = run.config
    parameter_count = count_parameters(build_meta_model(config))
    lines = [
        *run.corpus.notes,
        f"{run.directory}: {parameter_count:,} parameters, {config.scheme} at lr {config.lr:g}",
        f"{data.count_epochs(run.corpus, config):.2g} epochs, in {config.dtype} on {describe_hardware(config.device)}",
    ]
    epochs = data.count_epochs_by_source(run.corpus, config)
    lines += [f"{x.name}: {x.weight:.1%} of the tokens, {epochs[x.name]:.2g} epochs" for x in run.corpus.components]
    if class_count := count_sampled_classes(config):
        lines.append(
            f"training samples {class_count:,} classes per step, so `loss` is an estimate; `val_loss` is exact"
        )
    if config.fsdp:
        lines.append("the weights, gradients and optimizer state are sharded over the processes")
    if config.device not in KERNEL_DEVICES:
        lines.append(f"there are no kernels for {config.device} (CUDA needs Triton), so Mamba layers will be slow")
    if run.origin:
        lines.append(f"starting from step {run.origin['step']} of {run.origin['run']}")
    return lines


def describe_result(run: Run, is_stored: bool) -> str:
    result = run.result
    title = str(run.directory)
    if is_stored:
        modified_date = date.fromtimestamp((run.directory / "result.json").stat().st_mtime)
        title += f" (stored on {result.get('date', modified_date)})"
    if result["status"] != "done":
        return f"{title}: diverged by step {result['steps']}; try a lower --lr"
    bits = f" ({result['bits_per_byte']:.3f} bits per byte)" if "bits_per_byte" in result else ""
    sources = "".join(f"\n  {name}: {loss:.4f}" for name, loss in result.get("val_loss_by_source", {}).items())
    losses = f"train loss {result['train_loss']:.4f}, validation loss {result['val_loss']:.4f}"
    return f"{title}: done; {losses}{bits}{sources}"


def plot_losses(log: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    steps = np.array([line["step"] for line in log])
    losses = np.array([line["loss"] for line in log], float)
    window_size = max(1, len(log) // 50)
    moving_average = np.convolve(losses, np.ones(window_size) / window_size, "valid")
    val_lines = [line for line in log if "val_loss" in line]

    figure = Figure((5.5, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats per token)")
    axes.plot(steps, losses, color="C0", alpha=0.25, linewidth=0.7)
    axes.plot(steps[window_size - 1 :] - (window_size - 1) / 2, moving_average, color="C0", label="training")
    axes.plot([x["step"] for x in val_lines], [x["val_loss"] for x in val_lines], "oC1", label="validation")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=160)


def prepare_corpus(requested: Config, origin: dict | None) -> None:
    """--prepare needs neither the run's device nor its memory."""
    config = fill_derived_settings(requested)
    record = read_previous_record(config, origin)
    corpus = data.open_corpus(config, record)
    is_resuming = record and record["data_hash"] == corpus.hash and record.get("origin") == origin
    phase = record.get("data_phase") if record and is_resuming else plan_data_phase(config, corpus, origin)
    corpus = data.read_for_run(corpus, config, phase)
    data.compute_bits_per_byte(1.0, corpus, config)  # caches the vocabulary
    print(*corpus.notes, sep="\n")
    for name, _, source, _ in list_components(corpus, config.data):
        print(f"{name}: {len(source.train):,} training tokens are ready in {get_cache_directory()}")
