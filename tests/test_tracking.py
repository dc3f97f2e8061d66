"""--track, checked by reading the files that TensorBoard and Weights & Biases write."""

from pathlib import Path

import pytest
from conftest import interrupt_at, make_tiny_config, read_curve, read_directory

from train import train
from training import tracking

pytestmark = pytest.mark.usefixtures("temporary_cwd")
WANDB_BLOCK_SIZE = 32768
WANDB_HEADER_SIZE = 7


def read_tensorboard_curve(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory / "tensorboard")).Reload().Scalars("loss")
    return [(event.step, event.value) for event in events]


def read_wandb_curve(directory):
    """Parse the file that `wandb sync` uploads: a LevelDB log, whose records are split into fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    content = path.read_bytes()
    offset = WANDB_HEADER_SIZE
    points = []
    record = b""
    while offset + WANDB_HEADER_SIZE <= len(content):
        length = int.from_bytes(content[offset + 4 : offset + 6], "little")
        fragment_type = content[offset + 6]
        offset += WANDB_HEADER_SIZE + length
        record += content[offset - length : offset]
        if (padding := -offset % WANDB_BLOCK_SIZE) < WANDB_HEADER_SIZE:
            offset += padding
        if fragment_type in (1, 4):  # a whole record, or its last fragment
            items = {item.key or item.nested_key[0]: item.value_json for item in Record.FromString(record).history.item}
            points += [(int(items["_step"]), float(items["loss"]))] if "loss" in items else []
            record = b""
    return points


def read_expected_curve(directory):
    return [(step, pytest.approx(loss)) for step, loss in enumerate(read_curve(directory), 1)]


CURVE_READERS = {"tensorboard": read_tensorboard_curve, "wandb": read_wandb_curve}


@pytest.mark.parametrize("tracker", CURVE_READERS)
def test_tracker_has_each_step_once_after_a_crash(monkeypatch, tracker):
    config = make_tiny_config(out="a", track=tracker)
    checkpoints = []
    for step in 4, 8:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_at(patch, step)
            train(config, quiet=True)
        checkpoints.append(Path("a/checkpoint.pt").read_bytes())
    Path("a/checkpoint.pt").write_bytes(checkpoints[0])  # as after SIGKILL: steps 5 to 8 were sent but not saved
    train(config, quiet=True)
    assert CURVE_READERS[tracker](Path("a")) == read_expected_curve(Path("a"))


@pytest.mark.parametrize("tracker", CURVE_READERS)
def test_track_sends_the_log_of_a_finished_run(tracker):
    train(make_tiny_config(out="a"), quiet=True)
    train(make_tiny_config(out="a", track=tracker), quiet=True)
    assert CURVE_READERS[tracker](Path("a")) == read_expected_curve(Path("a"))


def test_foreign_tensorboard_events_are_preserved():
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("logs/tensorboard") as writer:
        writer.add_scalar("accuracy", 0.5, 1)
    foreign_files = read_directory(Path("logs"))
    train(make_tiny_config(out="logs", track="tensorboard"), quiet=True)
    assert foreign_files.items() < read_directory(Path("logs")).items()


def test_active_wandb_run_of_the_caller_stays_separate_and_open():
    import wandb

    Path("caller").mkdir()
    with wandb.init(dir=Path("caller").resolve()) as caller_run:
        train(make_tiny_config(out="a", track="wandb"), quiet=True)
        assert wandb.run is caller_run
        caller_run.log({"loss": 7.0})
    assert read_wandb_curve(Path("caller")) == [(0, 7.0)]
    assert read_wandb_curve(Path("a")) == read_expected_curve(Path("a"))


def test_tracker_error_does_not_stop_training(monkeypatch, capsys):
    backend = tracking.Backend(log_metrics=lambda step, metrics: 1 / (step - 3), close=lambda: None)
    monkeypatch.setattr("training.tracking.open_tensorboard", lambda config, directory: backend)
    assert train(make_tiny_config(out="a", track="tensorboard"), quiet=True)["steps"] == 12
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1
