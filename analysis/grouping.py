"""Partitioning a table into experiments, which must not share a curve, and aligning their LRs."""

import itertools
import math
import unicodedata
from collections import Counter, defaultdict
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from analysis import trackers
from analysis.curves import REPEAT_PREFIX, Run
from analysis.tables import Table
from analysis.trackers import KNOWN_SETTINGS
from config import UserError

MAX_CATEGORY_COUNT = 8  # a setting with more values may have been sampled from a range
MAX_GRID_VALUE_COUNT = 32  # a declared setting with more values was sampled
MIN_RANDOM_CURVE_LENGTH = 6  # the mean runs per curve that a split of a random search must leave
MAX_ROUNDING_RATIO = 1.02  # LRs at two sizes within this ratio are one LR, rounded differently
MAX_GRID_LR_COUNT = 200


class Grouping(NamedTuple):
    columns: list[str]  # the columns to group by
    mask: list[bool]  # the rows to analyze
    allows_repeats: bool  # whether rows with equal settings, size, LR and seed are no error
    notes: list[str]


@lru_cache(maxsize=4096)
def normalize_value(cell: str) -> str:
    """A key that is equal for equivalent spellings: `Adam` and `adam`, or `0.10` and `1e-1`."""
    try:
        return repr(float(cell))
    except ValueError:
        return unicodedata.normalize("NFKC", cell).casefold()


class Columns:
    """A table's columns, with the statistics that distinguish settings from outputs."""

    def __init__(self, table: Table, runs: list[Run], reserved: list[str]):
        self.runs = runs
        self.declared = table.declared
        self.values = {x: list(map(normalize_value, table.get_column(x))) for x in table.names}
        self.candidates = [
            name
            for name in table.names
            if name not in (*reserved, "seed")
            and self.count_values(name) > 1
            and not trackers.is_run_output(table, name)
        ]

    def count_values(self, name: str) -> int:
        return len(set(self.values[name]))

    def get_curve_keys(self, names: list[str]) -> list[tuple]:
        """For each run, its size and its values in the columns `names`."""
        return list(zip((run.size for run in self.runs), *(self.values[name] for name in names), strict=True))

    def count_lrs_per_curve(self, names: list[str]) -> Counter:
        points = set(zip(self.get_curve_keys(names), (run.lr for run in self.runs), strict=True))
        return Counter(key for key, _ in points)

    def count_collisions(self, names: list[str]) -> int:
        """The number of finished runs that equal an earlier one in size, LR, seed and `names`."""
        pairs = zip(self.get_curve_keys(names), self.runs, strict=True)
        keys = [(key, run.lr, run.seed) for key, run in pairs if not math.isnan(run.loss)]
        return len(keys) - len(set(keys))

    def find_values_with_curve(self, name: str) -> set[str]:
        """The values of the column `name` that have at least 3 LRs at some size."""
        return {value for (_, value), n in self.count_lrs_per_curve([name]).items() if n >= 3}

    def is_numeric(self, name: str) -> bool:
        return all(value[:1].isdigit() for value in self.values[name] if value)

    def is_categorical(self, name: str) -> bool:
        return name in KNOWN_SETTINGS and not self.is_numeric(name)

    def is_setting(self, name: str) -> bool:
        values = set(self.values[name])
        # A value that only diverged runs have, such as the step of the divergence, is an output.
        pairs = zip(self.values[name], self.runs, strict=True)
        stable_values = {value for value, run in pairs if math.isfinite(run.loss)}
        if name == "steps" and len(stable_values) == 1 and "epochs" not in self.values:
            return False
        if name in KNOWN_SETTINGS or name in self.declared:
            return True
        all_have_curves = self.find_values_with_curve(name) - {""} == values
        return all_have_curves and (stable_values == values or not self.is_numeric(name))

    def list_settings(self) -> list[str]:
        return list(filter(self.is_setting, self.candidates))

    def is_probable_setting(self, name: str) -> bool:
        """Like is_setting, but it suffices that 60% of the runs have a value with a curve."""
        values_with_curve = self.find_values_with_curve(name)
        run_count = sum(value in values_with_curve for value in self.values[name])
        return self.is_setting(name) or run_count > 0.6 * len(self.runs)

    def is_determined_by(self, name: str, names: list[str], include_size: bool = True) -> bool:
        """Whether the column is a function of `names`, and of the size if `include_size`."""
        keys = [key if include_size else key[1:] for key in self.get_curve_keys(names)]
        return len(set(zip(keys, self.values[name], strict=True))) == len(set(keys))

    def is_size_label(self, name: str) -> bool:
        """For sizes of (parameters, tokens): whether it names the former, or is a function of both."""
        parameter_counts = [run.size[0] for run in self.runs]
        pairs = set(zip(self.values[name], parameter_counts, strict=True))
        if len(pairs) == self.count_values(name) == len(set(parameter_counts)):
            return True
        return name not in KNOWN_SETTINGS and self.is_numeric(name) and self.is_determined_by(name, [])

    def is_sampled(self, name: str) -> bool:
        """Whether the setting was drawn at random: it has many values, and none is a baseline."""
        counts = Counter(self.values[name])
        if len(counts) <= MAX_CATEGORY_COUNT or max(counts.values()) > 0.2 * len(self.runs):
            return False
        if name in self.declared and len(counts) > MAX_GRID_VALUE_COUNT:
            return True
        is_known = name in self.declared or (name in KNOWN_SETTINGS and self.is_numeric(name))
        return is_known and fmean(self.count_lrs_per_curve([name]).values()) < 3


def find_sampled_settings(columns: Columns) -> list[str]:
    """The columns that a random search sampled. They add noise, and define no experiments."""
    if not is_random_search(columns.runs):
        has_curves = max(columns.count_lrs_per_curve([]).values()) >= 3
        return [name for name in columns.candidates if has_curves and columns.is_sampled(name)]

    # Split by categorical settings for as long as the curves keep enough runs.
    categorical = [x for x in columns.candidates if columns.is_categorical(x)]
    sampled = []
    for name in sorted(columns.candidates, key=columns.count_values):
        if name in categorical or columns.is_determined_by(name, categorical) or not columns.is_setting(name):
            continue
        lr_counts = list(columns.count_lrs_per_curve([*categorical, name]).values())
        is_balanced_grid = min(lr_counts) == max(lr_counts) >= 3
        has_enough_runs = fmean(lr_counts) >= MIN_RANDOM_CURVE_LENGTH
        if is_balanced_grid or (columns.count_values(name) <= MAX_CATEGORY_COUNT and has_enough_runs):
            categorical.append(name)
        else:
            sampled.append(name)
    return sampled


def find_groups(table: Table, runs: list[Run], reserved: list[str], requested: list[str] | None) -> Grouping:
    """`reserved` are the axis, LR, loss and step columns. `requested` is the value of --group."""
    columns = Columns(table, runs, reserved)
    sampled = [] if trackers.is_native_sweep(table) else find_sampled_settings(columns)
    sampled = [name for name in sampled if name not in (requested or [])]
    columns.candidates = [name for name in columns.candidates if name not in sampled]
    notes = [f"these settings were sampled, so the curves average over them: {', '.join(sampled)}"] if sampled else []
    # A tracker that declares settings declares all of them, so equal rows are repeats.
    allows_repeats = bool(table.declared or sampled) or is_random_search(runs)

    settings = requested if requested is not None else columns.list_settings()
    mask = [True] * len(runs)
    if columns.count_collisions(settings):
        # Some settings have unknown names. Exclude ablations, which vary one at a single LR.
        probable_settings = list(filter(columns.is_probable_setting, columns.candidates))
        lr_counts = columns.count_lrs_per_curve(probable_settings)
        has_curve = [lr_counts[key] > 1 for key in columns.get_curve_keys(probable_settings)]
        if any(has_curve) and not all(has_curve):
            mask = has_curve
            notes.append(f"{mask.count(False)} runs are excluded, because their settings were run at only one LR")
            remaining_runs = list(itertools.compress(runs, mask))
            columns = Columns(table.filter_rows(mask), remaining_runs, [*reserved, *sampled])
    if requested is not None:
        return Grouping(requested, mask, allows_repeats, notes)

    selected = select_columns(columns, [name for name in settings if name in columns.candidates])
    if ignored := [name for name in columns.candidates if name not in selected]:
        notes.append(f"these also vary, but do not split the runs unless --group names them: {', '.join(ignored)}")
    return Grouping(selected, mask, allows_repeats, notes)


def select_columns(columns: Columns, settings: list[str]) -> list[str]:
    # 1. Known non-numeric settings, such as the scheme, always split.
    selected = list(filter(columns.is_categorical, settings))

    # 2. Greedily add the column that resolves the most collisions with the fewest groups.
    def score_column(name: str) -> tuple[int, int]:
        group_count = len({key[1:] for key in columns.get_curve_keys([*selected, name])})
        return columns.count_collisions([*selected, name]), group_count

    # Run names and metrics have a distinct value in almost every row.
    low_cardinality = [x for x in columns.candidates if columns.count_values(x) <= len(columns.runs) / 3]
    while collision_count := columns.count_collisions(selected):
        best_column = min([*settings, *low_cardinality], key=score_column, default=None)
        if best_column is None or score_column(best_column)[0] == collision_count:
            break
        selected.append(best_column)

    # 3. Every other setting splits too, unless it is a function of the size or of the LR.
    for name in sorted(set(settings) - set(selected), key=lambda x: (columns.count_values(x), x)):
        depends_on_size = columns.is_determined_by(name, selected)
        depends_on_size &= not columns.is_determined_by(name, selected, include_size=False)
        max_lr_count = max(columns.count_lrs_per_curve(selected).values())
        depends_on_lr = max(columns.count_lrs_per_curve([*selected, name]).values()) == 1 < max_lr_count
        if not depends_on_size and not depends_on_lr:
            selected.append(name)
    return [name for name in columns.candidates if name in selected]


def split_rows(table: Table, names: list[str]) -> list[list[int]]:
    """The row indices of each group, when grouped by the columns `names`."""
    groups = defaultdict(list)
    for index, row in enumerate(table.rows):
        groups[tuple(normalize_value(row.cells[name]) for name in names)].append(index)
    return list(groups.values())


def has_repeats(table: Table, runs: list[Run], allows_repeats: bool) -> bool:
    """Whether two finished runs share a size, LR and seed: an error unless `allows_repeats`."""
    first_lines: dict[tuple, int] = {}
    for row, run in zip(table.rows, runs, strict=True):
        if math.isnan(run.loss):
            continue
        first_line = first_lines.setdefault((run.size, run.lr, run.seed), row.line)
        if first_line != row.line and not allows_repeats:
            raise UserError(
                f"{table.path}, lines {first_line} and {row.line} have the same size, LR and seed: pass the columns "
                "that distinguish them to --group, or add a seed column if they are repeats"
            )
        if first_line != row.line:
            return True
    return False


def has_dense_lrs(runs: list[Run]) -> bool:
    return len({run.lr for run in runs}) > MAX_GRID_LR_COUNT


def is_random_search(runs: list[Run]) -> bool:
    """Whether there are too many LRs for a grid, or several sizes that share almost no LR."""
    if has_dense_lrs(runs):
        return True
    lr_count = len({run.lr for run in runs})
    if len(runs) < 16 or lr_count <= 0.9 * len(runs) or len({run.size for run in runs}) == 1:
        return False
    return len({run.lr for run in merge_rounded_lrs(runs)}) > 12


def merge_rounded_lrs(runs: list[Run]) -> list[Run]:
    """Replace 0.001381 at one size by 0.00138, if another size has that LR."""
    sizes_by_lr = defaultdict(set)
    for run in runs:
        sizes_by_lr[run.lr].add(run.size)
    canonical_lrs = {}
    canonical_lr = 0.0
    for lr in sorted(sizes_by_lr):
        if lr < MAX_ROUNDING_RATIO * canonical_lr and not sizes_by_lr[lr] & sizes_by_lr[canonical_lr]:
            sizes_by_lr[canonical_lr] |= sizes_by_lr[lr]
        else:
            canonical_lr = lr
        canonical_lrs[lr] = canonical_lr
    return [run._replace(lr=canonical_lrs[run.lr]) for run in runs]


def bin_by_octave(runs: list[Run]) -> list[Run]:
    """Round each LR to the nearest power of 2. The runs in one bin become repeats."""
    return number_repeats([run._replace(lr=float(f"{2.0 ** round(math.log2(run.lr)):.3g}")) for run in runs])


def number_repeats(runs: list[Run]) -> list[Run]:
    """Replace each seed by the run's index among the finished runs of its size and LR."""
    repeat_counts: Counter = Counter()
    numbered = []
    for run in runs:
        repeat_counts[run.size, run.lr] += not math.isnan(run.loss)
        numbered.append(run._replace(seed=f"{REPEAT_PREFIX}{repeat_counts[run.size, run.lr]}"))
    return numbered
