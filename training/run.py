"""Starting and finishing a run: its resolved config, its corpus, its locked directory and its result."""

import json
import platform
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache, partial
from pathlib import Path

import data
from config import Config, UserError
from data import tokens
from data.mixture import parse_mixture
from ops.layout import KERNEL_DEVICES
from support.directories import update_source
from support.files import read_json, write_json, write_text
from support.identity import config_from_record, describe_text, is_same_text_source
from support.rng import fork_rngs
from training import distributed
from training.checkpoint_files import read_checkpoint, remove_unused_shards
from training.device import describe_hardware, use_threads
from training.flops import count_step_flops
from training.model_checks import require_causal_model
from training.resolve import resolve_config
from training.run_directory import (
    CHECKPOINT_NAME,
    open_run_directory,
    read_record,
    read_result,
    write_record,
    write_result,
)
from training.setup import build_cached_meta_model, build_meta_model, count_parameters
from training.source_hash import Source
from training.tracking import Tracker, check_tracker_installed

INHERITED_KEYS = ("data_python", "stored_tokens")  # they describe the tokens, so a resume or an extension keeps them


@dataclass
class Run:
    config: Config
    corpus: data.Corpus
    origin: dict | None = None  # the run that --extend or --init-from names
    directory: Path = Path()
    quiet: bool = True
    keep_checkpoint: bool = True
    result: dict = field(default_factory=dict)  # empty until the run has ended
    bits_per_nat: float = 0.0  # converts val_loss to bits per byte

    def log(self, *lines: str) -> None:
        if lines and not self.quiet:
            print(*lines, sep="\n", flush=True)


@contextmanager
def open_run(
    requested: Config, origin: dict | None, source: Source, quiet: bool, keep_checkpoint: bool
) -> Iterator[Run]:
    """The run, with its directory locked. The caller's thread count and RNG states are restored on exit."""
    build_cached_meta_model.cache_clear()  # a script may have changed `BLOCKS` since its last run
    config = resolve_config(requested)  # raises for an invalid or oversized model before any text is read
    check_tracker_installed(config.track)
    hashes = source.get_hashes()  # before the causality check, which may change a layer's module-level state
    load_corpus = partial(load_run_corpus, config, cache(partial(data.load_without_tails, config)))

    with distributed.init_process_group(config.device), ExitStack() as exit_stack:
        with use_threads(config.threads):
            require_causal_model(config)
        claim = partial(claim_directory, requested, config, origin, hashes, load_corpus, exit_stack)
        directory, record, result, messages = distributed.broadcast_from_rank0(claim)
        corpus = load_corpus(record)
        if corpus.hash != record["data_hash"]:
            raise UserError(f"--data {config.data} differs between the nodes")
        if not result:
            config = config_from_record(record)
            corpus = data.apply_phase(corpus, record["data_phase"], config)
        run = Run(config, corpus, origin, directory, quiet or distributed.get_rank() > 0, keep_checkpoint, result)
        run.log(*messages)
        if result:
            reuse_result(run)
        else:
            run.bits_per_nat = data.compute_bits_per_byte(1.0, corpus, config)  # may download a vocabulary, and fail
            run.log(*describe_run(run))
        with use_threads(config.threads), fork_rngs(config.device):
            yield run
    run.log(describe_result(run, is_stored=bool(result)))


def load_run_corpus(config: Config, load_current: Callable[[], data.Corpus], record: dict | None) -> data.Corpus:
    """The corpus as it is read now, unless `record` began on other tokens from the same, unchanged, source.

    That happens after an upgrade of nanohybrid, and for --data builtin after an upgrade of Python.
    """
    if record and (record.get("stored_tokens") or record.get("data_python") not in (None, platform.python_version())):
        with suppress(UserError):
            if load_current().hash == record["data_hash"]:
                return load_current()
        is_same_source = is_same_text_source(describe_text(config), describe_text(config_from_record(record)))
        if is_same_source and (corpus := data.load_stored_corpus(config, record["data_hash"])):
            return corpus
    return load_current()


def claim_directory(
    requested: Config,
    config: Config,
    origin: dict | None,
    hashes: dict[str, str],
    load_corpus: Callable[[dict | None], data.Corpus],
    exit_stack: ExitStack,
) -> tuple[Path, dict, dict, list[str]]:
    """Lock the run's directory and update its config.json. Returns the directory, record, result and messages."""
    parent = read_record(Path(origin["run"])) if origin and origin["kind"] == "extend" else None
    has_new_corpus = bool(origin and parent and load_corpus(parent).hash != origin["data_hash"])
    if origin and parent and has_new_corpus:
        is_mixture = parse_mixture(config.data) or len(parent.get("data_phase", {}).get("weights", [])) > 1
        if config.data == parent["data"] or not is_mixture:
            raise UserError(
                f"--data {config.data} is not the text that {origin['run']} trained on: use --init-from, "
                "or to keep the optimizer's state, give the new text as a mixture: 'PATH=1'"
            )

    def get_data_hash(record: dict | None) -> str:
        return load_corpus(record or parent).hash

    lookup_config = replace(config, dtype=requested.dtype)  # `auto` matches any stored dtype
    output = exit_stack.enter_context(open_run_directory(lookup_config, hashes, get_data_hash, origin))
    directory, record, source_entry, messages = output
    if origin and parent and not record:
        source_entry, messages = update_source(Path(origin["run"]), parent, hashes)

    result = read_result(directory)
    if record and result:
        if source_entry != record["source"]:
            write_json(directory / "config.json", record | {"source": source_entry})
    else:
        config = resolve_config(requested, record) if record else config
        previous = record or parent or {}
        extra = {key: previous[key] for key in INHERITED_KEYS if key in previous}
        extra |= {"version": record["version"]} if record else {}
        extra |= {"hardware": describe_hardware(config.device), "origin": origin}
        extra["data_phase"] = previous.get("data_phase") or data.build_phase_record(load_corpus(record or parent))
        if origin and parent and has_new_corpus and not record:
            plain_phase = {"weights": {origin["data_hash"]: 1.0}, "first_sequence": 0, "used_counts": {}}
            sequence_count = origin["step"] * config.batch_size
            extra["data_phase"] = data.build_phase_record(
                load_corpus(parent), parent.get("data_phase", plain_phase), sequence_count
            )
        write_record(directory, config, get_data_hash(record), source_entry, **extra)
        if tokens.is_custom(config.tokenizer):
            write_text(directory / "tokenizer.json", tokens.read_tokenizer_json(config.tokenizer))
    return directory, read_record(directory) or {}, result, messages


def halve_micro_batch(run: Run, error: Exception) -> bool:
    """After a GPU has run out of memory. Returns whether the run can restart, from its last checkpoint."""
    # The ranks' collectives still match only if they all failed at the same allocation.
    allocation = str(error).partition(". GPU")[0], traceback.format_tb(error.__traceback__)
    if run.config.micro_batch == 1 or not distributed.is_same_on_all_ranks(allocation):
        return False
    run.config = replace(run.config, micro_batch=run.config.micro_batch // 2)
    run.log(f"out of GPU memory: retrying with --micro-batch {run.config.micro_batch}")
    if distributed.get_rank() == 0:
        path = run.directory / "config.json"
        write_json(path, read_json(path) | {"micro_batch": run.config.micro_batch})
    return True


def reuse_result(run: Run) -> None:
    """For a finished run: raise if `run.keep_checkpoint` and its checkpoint is missing, and send its log to --track."""
    if "tokens" not in run.result:  # before 0.4.0, `flops` counted only the weights
        run.result["tokens"] = run.config.tokens_per_step * run.result["steps"]
        run.result["flops"] = count_step_flops(run.config) * run.result["steps"]
    if distributed.get_rank() > 0:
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


def read_log(directory: Path) -> list[dict]:
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


def finish_run(run: Run, result: dict) -> None:
    """Complete `result`, and write result.json and loss.png."""
    config = run.config
    result["bits_per_byte"] = result["val_loss"] * run.bits_per_nat if result["status"] == "done" else None
    result["parameters"] = count_parameters(build_meta_model(config))
    result["tokens"] = config.tokens_per_step * result["steps"]
    result["flops"] = count_step_flops(config) * result["steps"]
    result["epochs"] = data.count_epochs(run.corpus, config)
    if run.corpus.components:
        result["epochs_by_source"] = data.count_epochs_by_source(run.corpus, config)
    run.result = distributed.broadcast_from_rank0(partial(write_result, run.directory, result))
    if distributed.get_rank() == 0 and not run.keep_checkpoint:
        (run.directory / CHECKPOINT_NAME).unlink(missing_ok=True)
        remove_unused_shards(run.directory)
    if not run.quiet:
        from training.loss_plot import plot_losses  # matplotlib is slow to import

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
    if config.fsdp:
        lines.append("the weights, the gradients and the optimizer's state are sharded over the processes")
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
