"""Import runs from sweep.py, Weights & Biases (W&B), MLflow, Optuna, Ray Tune or a spreadsheet.

Only this file knows their column names, run states, step counters and missing values.
"""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from analysis import tables
from analysis.curves import Run
from analysis.tables import DIVERGED, NUMBER, THOUSANDS, Row, Table, parse_numbers, parse_quantity
from config import DIVERGED_LOSS, SETTINGS, Config, UserError

# Other tools' names for each column, in order of preference. `value` is Optuna's objective.
ALIASES = {
    "lr": "learning_rate eta max_lr peak_lr base_lr".split(),
    "loss": "value val_loss eval_loss valid_loss validation_loss final_loss train_loss".split(),
    "width": "d_model hidden_size n_embd hidden_dim".split(),
    "status": ["state"],
    "seed": "random_seed trainer.seed train.seed rng_seed".split(),
    "params": ["parameters"],
    "parameters": "params n_params num_params num_parameters model_size n".split(),
    "flops": "compute total_flops training_flops train_flops c".split(),
    "tokens": "n_tokens num_tokens train_tokens training_tokens total_tokens d".split(),
}
# Optuna writes params_, MLflow params. and metrics., Ray Tune config/, and W&B config and summary.
SETTING_PREFIX = re.compile(r"params[_.]|config[/.](train_loop_config/)?", re.IGNORECASE)
METRIC_PREFIX = re.compile(r"metrics\.|summary[/.]", re.IGNORECASE)
COLUMN_PREFIX = re.compile(rf"^({SETTING_PREFIX.pattern}|{METRIC_PREFIX.pattern}|user_attrs_)(?=.)")

KNOWN_SETTINGS = {*SETTINGS, "val_split", "dataset", "model", "bs", "wd"}
METRIC_NAME = re.compile(
    r".*(loss|ppl|perplexity|accuracy|time|_logged|seconds|_per_s).*|bits_per_byte|parameters|model_size|flops|epochs"
)
METADATA_NAME = re.compile(
    r"datetime.*|_.*|.*_id|seed|status|run|name|id|number|notes?|tags|user|created|updated|sweep|duration|date|hostname"
    r"|gpu_.*|pid|node_ip|logdir|done|file|checkpoint_dir_name|artifact_uri|tags\..*|system_attrs_.*"
)
COUNTER_NAME = re.compile(
    r"(?!.*(loss|acc|time|best|max|warmup|decay|per_|eval_|save_|log_))"
    r"(.*(step|iter|iteration|epoch)|.*s_(seen|run|done|completed|trained|since_restore))"
)
RUN_LENGTH_SETTING = re.compile(r"(?<!warmup_)steps|epochs|iters|tokens$|batch|^bs$|seq_len|^arch|^model|^data(set)?$")
MIN_PROGRESS = 0.95  # a run below this fraction of its peers' step count stopped early

# An allowlist, because an unknown state may denote a crash.
FINISHED_STATE = re.compile(
    r"(trialstate\.)?(done|finished|completed?|succe(ss|ssful|eded)|ok|terminated|true)", re.IGNORECASE
)
HEADING_UNIT = re.compile(r"\s*[(\[]([kmbt])(?:(?<=[mb])illions?)?[)\]]$", re.IGNORECASE)  # as in Params (M)
MISSING_VALUES = ("", "-", "none", "null", "n/a", "na", "#n/a")


def normalize_name(heading: str) -> str:
    """`Learning Rate`, `params.learning_rate` and `config/learning-rate` give `learning_rate`."""
    return re.sub(r"[\s/-]+", "_", COLUMN_PREFIX.sub("", HEADING_UNIT.sub("", heading.strip().lower())))


def read_table(path: Path, required: list[str], text: str | None = None) -> Table:
    """Read a CSV with the `required` columns or their aliases. `text` replaces its content."""
    required_names = [normalize_name(heading) for heading in required]

    def is_header(cells: list[str]) -> bool:
        return set(required_names) <= set(resolve_names(cells, required_names))

    header, records = tables.read_csv(path, text, is_header)
    if not is_header(header):
        raise UserError(
            f"{path} has no header with the columns {', '.join(required_names)} (found {', '.join(header[:60])}): "
            "rename them, or select others with --loss, --lr, and --axis or --target"
        )
    names = resolve_names(header, required_names)
    records = tables.select_data_records(path, records, len(header), [names.index(name) for name in required_names])
    indices = resolve_duplicates(header, names, records, required)
    notes = []
    for name in required_names:
        heading = header[indices[name]]
        has_conflict = f"{name}_2" in indices
        if has_conflict and header.count(heading) > 1:
            raise UserError(f"{path} has two columns named {heading}, with different values")
        if has_conflict or normalize_name(heading) != name:
            notes.append(f"{name} is read from the column {heading}")
    units = [match[1] if (match := HEADING_UNIT.search(heading)) else "" for heading in header]
    rows = [
        Row(line, {name: cells[i] and cells[i] + units[i] for name, i in indices.items()}) for line, cells in records
    ]
    declared = {name for name, index in indices.items() if SETTING_PREFIX.match(header[index])}
    metrics = {name for name, index in indices.items() if METRIC_PREFIX.match(header[index])}
    return Table(path, rows, declared, metrics, notes)


def resolve_names(header: list[str], required_names: list[str]) -> list[str]:
    """Normalize `header`. An alias replaces each absent required, status or seed column."""
    names = [normalize_name(heading) for heading in header]
    for name in (*required_names, "status", "seed"):
        aliases = [x for x in ALIASES.get(name, []) if x in names and x not in required_names]
        if name not in names and aliases:
            names = [name if other == aliases[0] else other for other in names]
    return names


def resolve_duplicates(header: list[str], names: list[str], records: list, required: list[str]) -> dict:
    """Name → column index. Columns of one name are merged in `records` unless they conflict."""

    def get_priority(index: int) -> tuple:
        # A logged LR is the schedule's last. transformers' train_loss is a mean, unlike train/loss.
        heading = header[index]
        return bool(SETTING_PREFIX.match(heading)), heading in required, "/" in heading

    indices = {}
    for name in dict.fromkeys(filter(None, names)):
        candidates = [index for index, other in enumerate(names) if other == name]
        primary, *duplicates = sorted(candidates, key=get_priority, reverse=True)
        indices[name] = primary
        for number, duplicate in enumerate(duplicates, 2):
            pairs = [(cells[primary], cells[duplicate]) for _, cells in records]
            if not any(first and second and first != second for first, second in pairs):
                for _, cells in records:
                    cells[primary] = cells[primary] or cells[duplicate]
            elif SETTING_PREFIX.match(header[primary]):
                indices[f"{name}_logged"] = duplicate
            else:
                indices[f"{name}_{number}"] = duplicate
    return indices


def require_unambiguous_lr(table: Table) -> None:
    """Raise if another column may be the LR setting, and `lr` a value from the schedule."""
    for name in table.names:
        is_lr = name in (*ALIASES["lr"], "lr_2") or name.endswith(".lr")
        is_logged = "lr" in table.declared and name not in table.declared
        if is_lr and not is_logged and table.get_column(name) != table.get_column("lr"):
            raise UserError(f"{table.path} has both lr and {name}, and one may be a schedule's last value: pass --lr")


def is_native_sweep(table: Table) -> bool:
    """Whether sweep.py wrote the table."""
    return table.has_columns("run", "status", "val_loss", "epochs")


def is_run_output(table: Table, name: str) -> bool:
    """Whether the column `name` is a metric or metadata, and therefore not a setting."""
    if name in table.declared:
        return False
    is_native_output = name in ("version", "tokens") and is_native_sweep(table)
    if name in table.metrics or METADATA_NAME.fullmatch(name) or is_native_output:
        return True
    return bool(METRIC_NAME.fullmatch(name)) and any(x[:1].isdigit() for x in table.get_column(name))


def get_finished_mask(table: Table) -> list[bool]:
    """For each row, whether its state is finished or diverged."""
    if not table.has_columns("status"):
        return [True] * len(table.rows)
    states = table.get_column("status")
    finished_states = set(filter(FINISHED_STATE.fullmatch, states)) or {""}  # only failures marked
    return [state in finished_states or bool(DIVERGED.fullmatch(state)) for state in states]


def drop_unconfigured_trials(table: Table, required: list[str]) -> Table:
    """Drop failed trials that lack a `required` setting, and other jobs, which lack them all."""
    mask = []
    for row, is_finished in zip(table.rows, get_finished_mask(table), strict=True):
        values = [row.cells[name] for name in required]
        mask.append(all(values) or (is_finished and any(values)))
    return table.filter_rows(mask) if any(mask) else table


def find_short_runs(table: Table, counter: str, size_columns: list[str]) -> list[bool]:
    """For each row, whether `counter` is below MIN_PROGRESS of runs of equal planned length."""
    lengths = [name for name in table.names if RUN_LENGTH_SETTING.search(name) and not is_counter_name(table, name)]
    key_columns = [name for name in (*size_columns, *lengths) if name != counter]
    keys = list(zip(*map(table.get_column, key_columns), strict=True))
    counts = [parse_quantity(cell) for cell in table.get_column(counter)]
    max_counts: dict[tuple, float] = defaultdict(float)
    for key, count in zip(keys, counts, strict=True):
        max_counts[key] = max(max_counts[key], count or 0)
    thresholds = [MIN_PROGRESS * max_counts[key] for key in keys]
    return [x is not None and 0 <= x < limit for x, limit in zip(counts, thresholds, strict=True)]  # -1 is unset


def is_counter_name(table: Table, name: str) -> bool:
    return name not in table.declared and bool(COUNTER_NAME.fullmatch(name))


def find_step_counters(table: Table, size_columns: list[str], lr: str, reserved: list[str]) -> list[str]:
    """The columns, other than `reserved`, whose name or values show each run's progress."""
    counters = []
    for name in [] if is_native_sweep(table) else table.names:
        if name in reserved or name in table.declared or name in KNOWN_SETTINGS - {"steps"}:
            continue
        counts = [parse_quantity(cell) for cell in set(table.get_column(name)) if cell]
        if not counts or None in counts:
            continue
        is_integer = all(count is not None and count.is_integer() for count in counts)
        if is_counter_name(table, name):
            is_counter = is_integer or name in ("epoch", "train_epoch")
        else:
            is_counter = is_integer and has_counter_values(table, name, size_columns, lr)
        if is_counter:
            counters.append(name)
    return counters


def has_counter_values(table: Table, name: str, size_columns: list[str], lr: str) -> bool:
    """Whether most runs share the maximum, and the others are neither ablations nor a curve."""
    if METADATA_NAME.fullmatch(name) or max(parse_quantity(cell) or 0 for cell in table.get_column(name)) < 10:
        return False  # an identifier, a flag or a device count
    settings = [other for other in table.names if other in KNOWN_SETTINGS and other != name]
    complete_keys = set()
    short_keys = set()
    short_lrs = defaultdict(set)
    for row, is_short in zip(table.rows, find_short_runs(table, name, size_columns), strict=True):
        key = tuple(row.cells[other] for other in (*size_columns, lr, *settings))
        if is_short:
            short_keys.add(key)
            short_lrs[row.cells[name]].add(row.cells[lr])
        elif row.cells[name]:
            complete_keys.add(key)
    is_ablation = short_keys <= complete_keys
    has_curve = any(len(lrs) >= 3 for lrs in short_lrs.values())
    return len(short_keys) < len(complete_keys) and not is_ablation and not has_curve


def read_sizes(table: Table, axis: str) -> list[Any]:
    """Parse the column `axis` as numbers. A column of names is returned as strings."""
    cells = table.get_column(axis)
    is_integer = isinstance(getattr(Config, axis, None), int)
    is_integer |= axis in ("params", "parameters", "tokens", *ALIASES["width"])
    if all(re.fullmatch(NUMBER, cell, re.IGNORECASE) or (is_integer and THOUSANDS.fullmatch(cell)) for cell in cells):
        values = parse_numbers(table, axis, is_integer)
        if math.inf in values:
            raise UserError(f"{table.path}, line {table.rows[values.index(math.inf)].line}: {axis} overflows a float")
        return [int(size) if size.is_integer() else size for size in values]
    sizes = [parse_quantity(cell) for cell in cells]
    if None not in sizes:
        return sizes
    if is_integer or sizes.count(None) < len(sizes) / 2:
        invalid_row = table.rows[sizes.index(None)]
        raise UserError(f"{table.path}, line {invalid_row.line}: {axis} is {invalid_row.cells[axis]!r}, not a number")
    return cells


def is_exported_nan(table: Table, row: Row, counters: list[str]) -> bool:
    """Ray Tune and MLflow export NaN as empty. Assume so if a run logged values, but no loss."""
    has_loss = any(x for name, x in row.cells.items() if "loss" in name and name not in table.declared)
    return bool(table.declared) and not has_loss and any(row.cells[name] for name in (*counters, *table.metrics))


def read_losses(
    table: Table, size_columns: list[str], loss: str, counters: list[str], diverged_above: float | None
) -> list[float]:
    """Each row's loss: infinite if the run diverged, and NaN if it did not finish."""
    short_masks = [find_short_runs(table, counter, size_columns) for counter in counters]
    losses = {}
    short_lines = set()
    has_value = []
    for row, is_finished, *is_short in zip(table.rows, get_finished_mask(table), *short_masks, strict=True):
        cell = row.cells[loss]
        is_complete = is_finished and not any(is_short)
        is_diverged = (
            DIVERGED.fullmatch(row.cells.get("status", ""))
            or (is_finished and DIVERGED.fullmatch(cell))
            or (is_complete and not cell and is_exported_nan(table, row, counters))
        )
        losses[row.line] = math.inf if is_diverged else math.nan
        has_value.append(is_finished and not is_diverged and cell.lower() not in MISSING_VALUES)
        if any(is_short):
            short_lines.add(row.line)

    finished = table.filter_rows(has_value)
    values = parse_numbers(finished, loss, hint="; write div if the run diverged, or nothing if it did not finish")
    is_exponentiated = is_perplexity(loss)
    threshold = diverged_above
    if threshold is None:
        threshold = math.exp(DIVERGED_LOSS) if is_exponentiated else DIVERGED_LOSS
    # DIVERGED_LOSS is in nats per token. On a larger scale, a high early loss is no divergence.
    scaled_threshold = max(threshold, 3 * min(values, default=0)) if diverged_above is None else threshold
    is_positive = sum(value > 0 for value in values) > 0.8 * len(values)
    for row, value in zip(finished.rows, values, strict=True):
        if value > scaled_threshold and (row.line not in short_lines or scaled_threshold == threshold):
            losses[row.line] = math.inf
        elif row.line not in short_lines:
            if is_positive and value in (0, -1):
                raise UserError(f"{table.path}, line {row.line}: {loss} is {value:g}; leave a missing value empty")
            losses[row.line] = math.log(value) if is_exponentiated and value > 0 else value
    return list(losses.values())


def is_perplexity(column: str) -> bool:
    return bool(re.search(r"(?<![a-z])ppl|perplexity", column))


def build_runs(table: Table, sizes: list[Any], lr: str, losses: list[float]) -> list[Run]:
    runs = []
    for row, size, learning_rate, loss in zip(table.rows, sizes, parse_numbers(table, lr), losses, strict=True):
        if not 0 < learning_rate < math.inf:
            raise UserError(f"{table.path}, line {row.line}: {lr} is {row.cells[lr]!r}, not a positive number")
        rounded_lr = float(f"{learning_rate:.10g}")  # 0.1 + 0.2 is the same LR as 0.3
        runs.append(Run(size, rounded_lr, loss, row.cells.get("seed", "")))
    return runs


def describe_assumptions(table: Table, losses: list[float], loss: str, counters: list[str]) -> list[str]:
    """Notes on how the table's runs were classified, and on the versions that produced them."""
    if is_native_sweep(table):
        versions = sorted({row.cells.get("version") or "unknown" for row in table.rows})
        return [f"the runs come from several nanohybrid versions: {', '.join(versions)}"] if len(versions) > 1 else []
    notes = []
    if not table.has_columns("status") and not counters:
        notes.append("the table has no state or step column, so every run with a loss is assumed to have finished")
    unfinished = table.filter_rows([math.isnan(value) for value in losses])
    if any(not cell or DIVERGED.fullmatch(cell) for cell in unfinished.get_column(loss)):
        notes.append("an unfinished run without a loss may have diverged: Optuna, for one, records a NaN as FAIL")
    if counters:
        notes.append(f"each run's progress is read from {', '.join(counters)}")
    return notes
