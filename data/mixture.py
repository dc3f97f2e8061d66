"""Mixtures of sources: the syntax of --data 'web/=0.7,code/=0.3', and each source's share of the sequences."""

import glob
import math
import os
import re

from config import UserError

EXAMPLE = "'web/=0.7,code/=0.3'"


def parse_mixture(data: str) -> dict[str, float]:
    """Source → weight, normalized. Empty if `data` is one source: a path that exists wins over this syntax."""
    path = os.path.expanduser(data)
    if "=" not in data or os.path.exists(path) or next(glob.iglob(path, recursive=True), None):
        return {}
    entries = re.findall(r"(.+?)=([^,=/]*)(?:,|$)", data, re.DOTALL)
    if ",".join(f"{source}={weight}" for source, weight in entries) != data.removesuffix(","):
        raise UserError(f"--data {data}: no such path, and in a mixture each source needs a weight, as in {EXAMPLE}")
    weights: dict[str, float] = {}
    for source, text in entries:
        source = source.strip()
        try:
            weight = float(text)
        except ValueError:
            weight = math.nan
        if not 0 < weight < 1e300:
            raise UserError(f"--data {data}: the weight of {source} must be a positive number, not {text!r}")
        if source in weights:
            raise UserError(f"--data {data}: {source} is listed twice")
        weights[source] = weight
    return {source: float(f"{weight / sum(weights.values()):.12g}") for source, weight in weights.items()}
