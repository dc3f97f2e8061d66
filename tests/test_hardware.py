"""Device selection, resource limits and worker placement, on mocked GPUs, cgroups and SLURM jobs."""

import errno
import os
import runpy
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock, call

import numba
import pytest
import torch
from conftest import ROOT, make_tiny_config, pytest_runtest_setup

import parallel
from config import Config, UserError
from ops import layout
from sweeps.directory import estimate_run_memory
from sweeps.scheduler import plan_workers
from train import train
from training import hardware
from training.hardware import query_nvidia_smi
from training.memory import GiB
from training.resolve import resolve_config

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="mocks a Linux machine")


@pytest.fixture(autouse=True)
def mock_host(tmp_path, monkeypatch):
    """128 cores, 1 TiB of memory, no GPU and no cgroup."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "query_nvidia_smi", lambda: None)
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 128)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**40, available=2**40))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128), raising=False)
    for name in list(os.environ):
        if name.startswith("SLURM_") or name == "CUDA_VISIBLE_DEVICES":
            monkeypatch.delenv(name)
    hardware.find_gpu_error.cache_clear()
    yield
    hardware.find_gpu_error.cache_clear()


@pytest.fixture
def mock_gpus(monkeypatch):
    """Two H100s."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=80 * GiB))
    monkeypatch.setattr(layout, "KERNEL_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr("training.memory.measure_sequence_bytes", lambda config, device: 2**20)


def mock_build_tools(monkeypatch, tmp_path, missing_dependency=None):
    monkeypatch.setattr("shutil.which", lambda name: None if missing_dependency == "compiler" else name)
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    if missing_dependency != "Python.h":
        (tmp_path / "Python.h").touch()


def set_environment(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def resolve_long_run(record=None, **changes):
    return resolve_config(make_tiny_config(**{"device": "auto", "dtype": "auto", "steps": 10**8} | changes), record)


def test_outdated_driver_raises_user_error(monkeypatch):
    def warn_about_driver():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old (Triggered at x)", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", warn_about_driver)
    with pytest.raises(UserError, match=r"driver on your system is too old\).*--device cpu"):
        resolve_long_run()
    assert resolve_long_run(device="cpu").device == "cpu"


@linux_only
def test_gpu_unsupported_by_the_torch_build_raises_user_error(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: x)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(hardware, "query_nvidia_smi", query_nvidia_smi)
    with pytest.raises(UserError, match="GPU 0: NVIDIA H100.*is built"):
        resolve_long_run()
    with pytest.raises(pytest.fail.Exception, match="cannot use"):  # a GPU test fails instead of being skipped
        pytest_runtest_setup(SimpleNamespace(get_closest_marker=lambda name: name == "gpu"))
    hardware.find_gpu_error.cache_clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_long_run().device == "cpu"


def test_gpu_run_compiles_only_with_triton(mock_gpus, tmp_path, monkeypatch):
    mock_build_tools(monkeypatch, tmp_path)
    config = resolve_long_run()
    assert (config.device, config.dtype, config.compile) == ("cuda", "bfloat16", True)
    monkeypatch.setattr(layout, "KERNEL_DEVICES", ("cpu",))
    assert resolve_long_run().compile is False
    with pytest.raises(UserError, match="--compile needs Triton"):
        resolve_long_run(compile=True)


def test_gpu_without_python_headers_raises_user_error(mock_gpus, tmp_path, monkeypatch):
    mock_build_tools(monkeypatch, tmp_path, "Python.h")
    with pytest.raises(UserError, match="Triton needs Python.h"):
        resolve_long_run()


@pytest.mark.parametrize("missing_dependency", ["compiler", "Python.h"])
def test_missing_build_tool_overrides_stored_compile_setting(tmp_path, monkeypatch, missing_dependency):
    mock_build_tools(monkeypatch, tmp_path, missing_dependency)
    record = {"hardware": hardware.describe_hardware("cpu"), "dtype": "float32", "compile": True}
    assert resolve_long_run().compile is resolve_long_run(record).compile is False
    with pytest.raises(UserError, match=f"--compile needs.*{missing_dependency}"):
        resolve_long_run(compile=True)


def test_macos_defaults_to_the_cpu_and_the_workqueue_threading_layer(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (hardware.select_device("auto"), hardware.select_device("mps")) == ("cpu", "mps")
    monkeypatch.setattr(numba.config, "THREADING_LAYER", "default")
    monkeypatch.setattr(sys, "platform", "darwin")
    runpy.run_path(str(ROOT / "ops/cpu/__init__.py"))
    assert numba.config.THREADING_LAYER == "workqueue"


CGROUP_V2_FILES = {
    "membership": "0::/job/step",
    "job/cpu.max": "400000 100000",
    "job/step/cpu.max": "max 100000",
    "job/memory.max": 2 * GiB,
}
CGROUP_V1_FILES = {
    "membership": "4:cpu,cpuacct:/\n3:memory:/unmounted",
    "cpu,cpuacct/cpu.cfs_quota_us": 400000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2 * GiB,
}


@linux_only
@pytest.mark.parametrize(
    "files, variables",
    [(CGROUP_V2_FILES, {}), (CGROUP_V1_FILES, {}), ({}, {"SLURM_CPUS_PER_TASK": 4, "SLURM_MEM_PER_NODE": 2048})],
    ids=["cgroup v2", "cgroup v1", "SLURM"],
)
def test_worker_count_and_memory_check_follow_the_job_limits(tmp_path, monkeypatch, files, variables):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    set_environment(monkeypatch, **variables)
    assert (hardware.get_cpu_limit(), hardware.get_memory_limit()) == (4, 2 * GiB)
    assert plan_workers("cpu", None, 99, GiB / 4) == [None, None]
    with pytest.raises(UserError, match="the cpu has 2.0"):
        resolve_long_run(width=1024, depth=16)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_TASKS_PER_NODE": "4", "SLURM_CPUS_PER_TASK": 8},
        {"SLURM_TASKS_PER_NODE": "4(x2)", "SLURM_CPUS_PER_TASK": 8},
        {"SLURM_TASKS_PER_NODE": "4"},
        {"SLURM_TASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": 32, "LOCAL_WORLD_SIZE": 4},
    ],
    ids=["srun", "srun on two nodes", "srun without --cpus-per-task", "torchrun"],
)
def test_four_ranks_divide_a_slurm_allocation(monkeypatch, variables):
    set_environment(monkeypatch, WORLD_SIZE=8, SLURM_CPUS_ON_NODE=32, SLURM_MEM_PER_CPU=1024, **variables)
    monkeypatch.setattr(hardware, "TORCH_THREAD_COUNT", 128)
    assert (hardware.select_thread_count(), hardware.get_memory_limit()) == (8, 8 * GiB)


def test_narrow_runs_share_a_gpu_and_wide_runs_do_not(mock_gpus, monkeypatch):
    narrow, wide = (estimate_run_memory(Config(width=width, device="cuda")) for width in (128, 2048))
    assert plan_workers("cuda", None, 99, narrow) == ["0", "1"] * 4
    assert plan_workers("cuda", None, 99, wide) == ["0", "1"]
    assert plan_workers("cuda", None, 3, narrow) == plan_workers("cuda", 3, 99, wide) == ["0", "1", "0"]

    set_environment(monkeypatch, CUDA_VISIBLE_DEVICES="5,7", SLURM_CPUS_PER_TASK=4)  # each worker needs a core
    assert plan_workers("cuda", None, 99, narrow) == ["5", "7"] * 2
    set_environment(monkeypatch, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, LOCAL_RANK=1)
    assert plan_workers("cuda", None, 99, narrow) == ["7"] * 2


@linux_only
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK])
def test_file_system_without_flock_raises_user_error(tmp_path, monkeypatch, error_number):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(error_number, os.strerror(error_number))))
    with pytest.raises(UserError, match="flock"):
        train(make_tiny_config(out=tmp_path / "run"))


@pytest.mark.parametrize("variables, gpu_index", [({}, 5), ({"SLURM_LOCALID": 1}, 1), ({"LOCAL_RANK": 2}, 2)])
def test_nccl_is_bound_to_the_gpu_of_the_model(monkeypatch, variables, gpu_index):
    set_environment(monkeypatch, WORLD_SIZE=16, RANK=13, **variables)
    dist = Mock(is_initialized=lambda: False)
    monkeypatch.setattr(parallel, "dist", dist)
    monkeypatch.setattr(parallel, "create_tensor_group", parallel.create_tensor_group.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    gpu = torch.device("cuda", gpu_index)
    with parallel.init_process_group("cuda"):
        assert torch.cuda.set_device.mock_calls == [call(gpu)]
        assert dist.new_group.mock_calls == [call(backend="nccl", device_id=gpu)]
        assert dist.init_process_group.call_args.kwargs["timeout"].days >= 1


def test_failed_connection_names_the_interface_variable(monkeypatch):
    set_environment(monkeypatch, WORLD_SIZE=2)
    monkeypatch.setattr(parallel.dist, "init_process_group", Mock(side_effect=RuntimeError("connectFullMesh failed")))
    with pytest.raises(UserError, match="connectFullMesh.*GLOO_SOCKET_IFNAME"), parallel.init_process_group("cpu"):
        pass


def test_tiny_step_defaults_to_one_thread(monkeypatch):
    monkeypatch.setattr(hardware, "TORCH_THREAD_COUNT", 2)
    assert resolve_long_run(threads=None).threads == 1
    assert resolve_long_run(threads=None, batch_size=1024).threads == 2


@linux_only
def test_command_makes_openmp_threads_sleep_when_idle():
    environment = {name: x for name, x in os.environ.items() if name != "OMP_WAIT_POLICY"}
    environment |= {"OMP_DISPLAY_ENV": "verbose"}
    result = subprocess.run([sys.executable, "-c", "import train"], cwd=ROOT, env=environment, capture_output=True)
    assert b"GOMP_SPINCOUNT = '0'" in result.stderr
