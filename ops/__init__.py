"""One file per operation: its definition in plain torch, then the dispatch to a faster version.

The `plain_` functions are the definitions. verify.py compares each faster implementation with its
definition before its first use, so an edit to a definition takes effect. ops/cpu/ has the Numba
kernels, and ../scan.py the Triton ones.
"""

from ops.conv import causal_conv1d
from ops.scan import plain_scan, selective_scan

__all__ = ["causal_conv1d", "plain_scan", "selective_scan"]
