"""`make gpu-check`: test and time the GPU path, and write one Markdown report.

Each check runs in its own process, and its section is written as soon as it ends. A failure stops
no other check.
"""

import importlib.metadata
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from support import cli
from support.formats import VERSION

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT = 470  # seconds, for all checks together
PACKAGES = "torch triton numba mamba-ssm causal-conv1d fla-core".split()
CPU_FLAGS = "--device cpu --compile false --tokenizer bytes --width 128 --depth 4"
CPU_FLAGS += " --batch-size 2 --seq-len 16 --steps 3 --val-tokens 64"

parser = cli.Parser("benchmarks/gpu_check", __doc__)
parser.add_option("--out", Path, "FILE", "the report (default: runs/gpu-check.md)", default=Path("runs/gpu-check.md"))
parser.add_option("--nanochat", Path, "DIR", "a checkout of karpathy/nanochat to compare with")
parser.add_switch("--cpu", "test this script itself: run every command on the CPU at a tiny size")


class Check(NamedTuple):
    title: str
    arguments: str  # of the Python interpreter
    timeout: float  # seconds


class Outcome(NamedTuple):
    check: Check
    status: str  # passed, failed, timed out or skipped
    seconds: float
    output: str


def plan_checks(
    run_directory: str, nanochat: Path | None, on_cpu: bool
) -> tuple[list[Check], list[Check], list[Check]]:
    """The correctness checks, the commands that fill the compiler's cache, and the timed checks."""
    device_flags = CPU_FLAGS if on_cpu else "--device cuda"
    bench = f"bench.py {{}} {device_flags}".format
    torchrun = "-m torch.distributed.run --standalone"
    train_command = f"{torchrun} train.py --arch MHMH --width 1024 {device_flags} --out {shlex.quote(run_directory)}"
    pytest = "-m pytest -q --tb=short -m"
    correctness = [
        Check("GPU tests", f"{pytest} 'gpu and not large_memory' -n auto --maxprocesses 5", 190),
        Check("Training under torchrun", train_command, 190),
    ]
    # Compiled code is cached per block type, so a shallow model compiles all that a deep one needs.
    cases = ["scan conv", "linear", "step --width 256", "step --width 1024", "mfu"]
    warmups = [] if on_cpu else [Check(case, bench(f"{case} --depth 4 --tokenizer bytes"), 190) for case in cases]
    nanochat_flags = f" --nanochat {shlex.quote(str(nanochat.resolve()))}" if nanochat else ""
    timed = [
        Check("GPU tests with large tensors", f"{pytest} large_memory", 60),
        Check("Scan and conv", bench("scan conv"), 40),
        Check("Training step", bench("step"), 100),
        Check("MFU", bench("mfu"), 80),
        Check("SSD, GLA and Gated DeltaNet", bench("linear"), 50),
        Check("The hybrid study's proxy run", bench("proxy"), 100),
        Check("A sweep of narrow proxies", bench("sweep"), 80),
        Check("Time to a validation loss", bench("nanochat") + nanochat_flags, 120),
    ]
    return correctness, warmups, timed


def run_check(check: Check, deadline: float) -> Outcome:
    start = time.monotonic()
    if start >= deadline:
        return Outcome(check, "skipped", 0, "The time limit was reached before this check.")
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, "-u", *shlex.split(check.arguments)]
        process = psutil.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        try:
            status = "failed" if process.wait(min(check.timeout, deadline - start)) else "passed"
        except psutil.TimeoutExpired:
            status = "timed out"
            for descendant in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            process.wait()
        output.seek(0)
        return Outcome(check, status, time.monotonic() - start, output.read())


def format_section(outcome: Outcome) -> str:
    """bench.py's table as it is, and the end of any other output as a code block."""
    lines = outcome.output.splitlines()
    table = [line for line in lines if line.startswith("|")]
    log = [line for line in lines if line.strip() and not line.startswith("|")]
    shown_count = 40 if outcome.status != "passed" else 0 if table else 3
    paragraphs = [
        f"## {outcome.check.title}: {outcome.status} in {outcome.seconds:.0f} s",
        f"    python {outcome.check.arguments}",
        "\n".join(table),
        "\n".join(f"    {line[:300]}" for line in log[max(0, len(log) - shown_count) :]),
    ]
    return "".join(f"{paragraph}\n\n" for paragraph in paragraphs if paragraph)


def describe_environment() -> str:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    gpus = subprocess.run(query, capture_output=True, text=True).stdout.strip() if shutil.which("nvidia-smi") else ""
    environment = {
        "GPU, memory, driver": "; ".join(gpus.splitlines()) or "none found",
        "Host": f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} CPUs",
        "nanohybrid": VERSION,
        "Python": platform.python_version(),
    }
    for package in PACKAGES:
        distribution = next(iter(importlib.metadata.distributions(name=package)), None)
        environment[package] = distribution.version if distribution else "not installed"
    items = "".join(f"- {name}: {value}\n" for name, value in environment.items())
    return f"# GPU check, {time.strftime('%Y-%m-%d')}\n\n{items}\n"


def run_checks(
    concurrent: list[Check], warmups: list[Check], timed: list[Check], report: Path, time_limit: float
) -> list[Outcome]:
    """Run `concurrent` and `warmups` together, and then each of `timed` alone."""
    deadline = time.monotonic() + time_limit
    outcomes = []

    def record_outcome(outcome: Outcome) -> None:
        outcomes.append(outcome)
        print(f"{outcome.check.title}: {outcome.status} in {outcome.seconds:.0f} s", flush=True)
        with open(report, "a", encoding="utf-8") as file:
            file.write(format_section(outcome))

    with ThreadPoolExecutor(len(concurrent) + len(warmups)) as executor:
        for check in warmups:
            executor.submit(run_check, check, deadline)
        for future in as_completed([executor.submit(run_check, x, deadline) for x in concurrent]):
            outcome = future.result()
            # Retry it alone.
            if outcome.status == "failed" and "CUDA out of memory" in outcome.output:
                timed = [outcome.check, *timed]
            else:
                record_outcome(outcome)
    for check in timed:
        record_outcome(run_check(check, deadline))
    return outcomes


def main(flags: Namespace) -> None:
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    flags.out.write_text(describe_environment(), encoding="utf-8")
    has_gpu = Check("A usable GPU", "-c 'import torch; torch.zeros(1).cuda()'", 60)
    with tempfile.TemporaryDirectory() as run_directory:
        correctness, warmups, timed = plan_checks(run_directory, flags.nanochat, flags.cpu)
        if not flags.cpu:  # without a GPU the tests would all be skipped, which looks like a pass
            correctness.append(has_gpu)
        outcomes = run_checks(correctness, warmups, timed, flags.out, TIME_LIMIT)
    print(f"report: {flags.out}")
    sys.exit(any(outcome.status != "passed" for outcome in outcomes))


if __name__ == "__main__":
    cli.run_command(main, parser.parse_flags())
