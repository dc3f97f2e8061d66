"""The imports of the fork server, which every worker inherits. See __init__.py."""

import torch._dynamo.config  # noqa: F401  # torch's optimizers import Dynamo on first use
from numba.core.registry import cpu_target

import train  # noqa: F401
from ops.cpu import delta_rule, scan  # noqa: F401
from sweeps import results  # noqa: F401  # the main script imports it

cpu_target.target_context.refresh()  # Numba otherwise does this on its first call, in every worker
