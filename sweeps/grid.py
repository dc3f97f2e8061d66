"""Expand a TOML file and flags into the list of configs that they describe."""

import itertools
import math
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import param
from config import EXECUTION_SETTINGS, RECIPES, Config, UserError, format_flag, get_non_default_settings, get_settings

MAX_RUNS = 100_000
Grid = dict[str, list]  # setting → its values. Every combination is a run
SIZE_SETTINGS = "arch expand width depth steps batch_size seq_len switch_step tokens_per_parameter".split()


class Design(NamedTuple):
    configs: list[Config]
    out: str | None
    axis: str | None
    max_seeds: int | None


def read_design(file: Path | None, overrides: Grid, defaults: Grid, for_laptop: bool = False) -> Design:
    """`overrides` holds the flags, which take precedence over the file."""
    shared = read_toml(file) if file else {}
    overrides = {name: values or [True] for name, values in overrides.items()}  # a bare --zoh
    output_directory, *extra_values = overrides.pop("out", [shared.pop("out", None)])
    if extra_values:
        raise UserError(f"--out takes one directory, not also {extra_values[0]}: put the TOML file before the flags")
    axis = shared.pop("axis", None)
    max_seeds = shared.pop("most_seeds", None)
    if max_seeds is not None and (type(max_seeds) is not int or max_seeds < 1):
        raise UserError(f"{file}: most_seeds must be a positive integer")

    tables = shared.pop("grid", [{}])  # each [[grid]] adds its own settings to the shared ones
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UserError(f"{file}: write each grid under [[grid]], with double brackets")
    grids = [parse_grid(defaults | shared | table, file) for table in tables]
    if for_laptop:
        grids = shrink_grids(grids)

    choices: Grid = {name: overrides.pop(name) for name in ("recipe", "scheme", "optimizer") if name in overrides}
    overrides = parse_grid(overrides, None)
    grids = [grid | overrides for grid in select_grids(grids, choices)]
    for name in EXECUTION_SETTINGS:
        if any(len(grid.get(name, [])) > 1 for grid in grids):
            raise UserError(f"{format_flag(name)} is an execution setting, so it takes one value")
    return Design(expand_grids(grids), output_directory and str(output_directory), axis, max_seeds)


def read_toml(path: Path) -> dict:
    installed_path = Path(__file__).parent.parent / path  # the wheel includes experiments/
    if not path.exists() and installed_path.exists():
        path = installed_path
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def parse_grid(table: dict, file: Path | None) -> Grid:
    grid = {name.replace("-", "_"): x if isinstance(x, list) else [x] for name, x in table.items()}
    prefix = f"{file}: " if file else ""
    for name, values in grid.items():
        if name not in vars(Config()):
            raise UserError(f"{prefix}{name} is not a setting; see --help")
        if not values:
            raise UserError(f"{prefix}{name} has no values")
    return grid


def select_grids(grids: list[Grid], choices: Grid) -> list[Grid]:
    """Select the grids with the chosen recipe, scheme and optimizer, to which their LRs belong.

    A choice that matches no grid selects all of them, with the default LRs instead of the file's.
    """

    def contains_value(grid: Grid, name: str, value: str) -> bool:
        recipe_defaults = [getattr(Config(recipe=x), name) for x in grid.get("recipe", ["paper"])]
        return value in grid.get(name, recipe_defaults)

    selected = []
    for values in itertools.product(*choices.values()):
        choice = dict(zip(choices, values, strict=True))
        matching = [x for x in grids if all(contains_value(x, *item) for item in choice.items())]
        choice_grid = {name: [value] for name, value in choice.items()}
        if matching:
            selected += [grid | choice_grid for grid in matching]
        else:
            selected += [grid | choice_grid | {"lr": [None]} for grid in grids]
    return selected


def expand_grids(grids: list[Grid]) -> list[Config]:
    run_count = sum(math.prod(map(len, grid.values())) for grid in grids)
    if run_count > MAX_RUNS:
        raise UserError(f"the grid has {run_count:,} runs, and the limit is {MAX_RUNS:,}")
    configs = []
    for grid in grids:
        for values in itertools.product(*grid.values()):
            configs.append(Config(**dict(zip(grid, values, strict=True))))
    return list(dict.fromkeys(configs))


def group_by_family(configs: list[Config]) -> list[list[Config]]:
    """Group the configs that differ only in width and seed."""
    families: dict[Config, list[Config]] = {}
    for config in configs:
        families.setdefault(replace(config, width=1, seed=0), []).append(config)
    return list(families.values())


def fill_lr_grids(configs: list[Config]) -> list[Config]:
    """Where `lr` is unset, use a grid from 0.1× to 10× the default LRs, the same at every width."""
    filled = []
    for family in group_by_family(configs):
        default_indices = [param.get_grid_index(param.get_default_lr(config)) for config in family]
        grid_lrs = [param.get_grid_lr(index) for index in range(min(default_indices) - 2, max(default_indices) + 3)]
        lrs = [family[0].lr] if family[0].lr else grid_lrs
        filled += [replace(config, lr=lr) for config in family for lr in lrs]
    return list(dict.fromkeys(filled))


def get_varied_settings(configs: list[Config]) -> list[str]:
    """The settings in which the configs differ, except through the recipe's defaults alone."""
    differing = [name for name in vars(Config()) if name != "out" and len({getattr(c, name) for c in configs}) > 1]
    explicit_names = {name for x in configs for name in get_non_default_settings(get_settings(x))}
    return [name for name in differing if name in explicit_names or name not in RECIPES["paper"]]


def format_label(config: Config, names: list[str]) -> str:
    return " ".join(f"{name}={getattr(config, name)}" for name in names)


def get_min_depth(arch: str, expand: object) -> int:
    """The depth that fits one period of the block pattern and of the --expand pattern."""
    block_period = {"jamba": 8, "nemotron-h": 4}.get(arch, len(arch))
    expand_period = {"tapering": 3, "reverse": 3, "alternating": 2}.get(str(expand), str(expand).count(",") + 1)
    return max(block_period, expand_period)


def shrink_grids(grids: list[Grid]) -> list[Grid]:
    """--laptop: the same design at laptop size, on the built-in text. Values keep their order."""
    grids = [{name: [getattr(Config, name)] for name in SIZE_SETTINGS} | grid for grid in grids]

    def get_distinct_values(name: str) -> list:
        return sorted({value for grid in grids for value in grid[name]})

    depths = [get_min_depth(arch, expand) for grid in grids for arch in grid["arch"] for expand in grid["expand"]]
    min_depth = max(2, *depths)
    min_width = 32 if len(get_distinct_values("width")) <= 4 else 16
    min_batch_size = 8 if len(get_distinct_values("batch_size")) == 1 else 2
    min_seq_len = 64 if len(get_distinct_values("seq_len")) == 1 else 16

    def shrink_value(name: str, value: int) -> int:
        rank = get_distinct_values(name).index(value)
        sizes = {
            "width": min_width * 2**rank,
            "depth": min_depth * (rank + 1),
            "steps": min(200 * (rank + 1), value),
            "batch_size": min_batch_size * 2**rank,
            "seq_len": min_seq_len * 2**rank,
        }
        return sizes[name]

    fixed_settings: Grid = {"head_dim": [8], "base_width": [min_width], "val_tokens": [8192]}
    fixed_settings |= {"data": ["builtin"], "val_data": [None], "tokenizer": ["bytes"], "max_tokens": [None]}
    shrunk_grids = []
    for grid in grids:
        shrunk_grid = grid | fixed_settings
        for name in "width", "depth", "steps", "batch_size", "seq_len":
            shrunk_grid[name] = [shrink_value(name, value) for value in grid[name]]
        steps = shrunk_grid["steps"][0]
        shrunk_grid["switch_step"] = [x and x * steps // grid["steps"][0] for x in grid["switch_step"]]
        shrunk_grid["tokens_per_parameter"] = [x and x / 20 for x in grid["tokens_per_parameter"]]
        shrunk_grids.append(shrunk_grid)
    return shrunk_grids
