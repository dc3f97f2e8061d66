"""Report whether the best LR transfers, or fit a scaling law, from a sweep directory or any CSV.
Given a probe's directory, redraw its figures.

The implementation is in sweeps/results.py and analysis/. No torch is imported.
"""

from pathlib import Path

from support import cli

parser = cli.Parser("analyze", __doc__)
parser.add_argument("path", type=Path, help="a sweep or probe directory, or a CSV of runs")
parser.add_switch("--json", "print the summaries as JSON", dest="as_json")
parser.add_option("--out", Path, "DIR", "for report.md and the figures (default: the sweep's)")
parser.add_switch("--scaling-law", "fit the loss against the columns parameters and tokens")
target_help = "predict the best LR, and with --scaling-law the loss, at this size, as in parameters=1e9 tokens=2e10"
parser.add_option("--target", str, "COLUMN=N", target_help, nargs="+", action="extend")
parser.add_option("--axis", str, "COLUMN", "the column of sizes (default: width, or else depth)")
parser.add_option("--lr", str, "COLUMN", "the column of LRs (default: lr)")
parser.add_option("--loss", str, "COLUMN", "the column of losses (default: loss, or val_loss for sweep.py's tables)")
parser.add_option("--group", str, "COLUMN", "the columns to group by (default: every setting that varies)", nargs="*")
parser.add_option("--between", str, "SIZE", "proxy and target (default: first and last)", nargs=2)
parser.add_option("--predict", float, "N", "evaluate the law at this size (default: 4 × the last)")
parser.add_option("--diverged-above", float, "LOSS", "divergence threshold (default: max(20, 3 × the lowest loss))")
parser.add_argument("--no-intervals", dest="intervals", action="store_false", help="skip the law's bootstrap")
if __name__ == "__main__":
    flags = parser.parse_flags()  # before NumPy loads, so that --help and usage errors are fast

import math
from argparse import Namespace

from analysis import tables
from config import UserError
from probes import reporting
from sweeps.results import analyse, run_analysis  # noqa: F401 (the Python API)


def parse_target(arguments: list[str]) -> dict[str, float]:
    target = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        value = tables.parse_quantity(text)
        if not name or value is None or not 0 < value < math.inf:
            raise UserError(f"--target {argument}: expected COLUMN=N with N > 0, as in n=1e9")
        target[name] = value
    return target


def main(flags: Namespace) -> None:
    if probe_tables := reporting.find_tables(flags.path):
        if flags.as_json:
            raise UserError(f"--json is for sweeps: a probe's results are in {probe_tables[0]}")
        for table in probe_tables:
            reporting.report_probe(table, flags.out or table.parent)
        return
    if flags.predict is not None and not 0 < flags.predict < math.inf:
        raise UserError(f"--predict must be a positive number, got {flags.predict}")
    flags.target = parse_target(flags.target or [])
    run_analysis(**vars(flags))


if __name__ == "__main__":
    cli.run_command(main, flags)
