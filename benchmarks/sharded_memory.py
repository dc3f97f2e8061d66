"""Each rank's peak memory above the idle process, on CPUs. Run it alone, and then under torchrun:

    python -m benchmarks.sharded_memory
    torchrun --nproc-per-node 4 -m benchmarks.sharded_memory

It trains for two steps and saves a checkpoint, so the peak covers initialization and saving too.
"""

import resource
import tempfile
from argparse import Namespace

import psutil

import parallel
import train
from support import cli
from training.hardware import tune_allocator

DEFAULTS: dict = dict(
    recipe="fast", arch="MHMH", width=1024, steps=2, batch_size=4, seq_len=16, val_tokens=64, device="cpu"
)
WARMUP: dict = dict(width=64, depth=4, head_dim=16, bigram_rows=64)

parser = cli.Parser("benchmarks/sharded_memory", __doc__)
parser.add_settings("recipe", "arch", "width", "depth")


def main(flags: Namespace) -> None:
    tune_allocator()
    settings: dict = DEFAULTS | cli.get_given_settings(flags) | {"fsdp": True, "quiet": True}
    with parallel.init_process_group("cpu"), tempfile.TemporaryDirectory() as local_directory:
        directory = parallel.broadcast_from_rank0(lambda: local_directory)
        train.train(**settings | WARMUP, out=f"{directory}/warmup")  # loads every kernel
        idle_bytes = psutil.Process().memory_info().rss
        result = train.train(**settings, out=f"{directory}/run")
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in KiB on Linux
    print(
        f"rank {parallel.get_rank()} of {parallel.get_world_size()}: {result['parameters']:,} parameters, "
        f"{(peak_bytes - idle_bytes) / 2**20:,.0f} MiB above {idle_bytes / 2**20:,.0f} MiB idle"
    )


if __name__ == "__main__":
    cli.run_command(main, parser.parse_flags())
