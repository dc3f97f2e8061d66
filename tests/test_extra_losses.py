"""context.add_loss and context.log, added to a copy of the code as docs/extending.md describes."""

import json
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F
from conftest import copy_checkout, make_tiny_config, read_log

import batches
import data
import layers
from config import UserError
from model import BLOCKS
from sample import load_model
from train import train
from training.resolve import resolve_config, start_training

CONFIG = make_tiny_config(arch="MT", depth=4, batch_size=7, steps=3, head_init="sp", clip=0, data="recall")
EDITS = [
    (
        "layers.py",
        "        return self.down(F.silu(self.gate(x)) * self.up(x))",
        """\
        context.add_loss("activity", 0.1 * self.up(x).square().mean())
        context.log("mean_gate", self.gate(x).mean())
""",
    ),
    (
        "model.py",
        "        return F.cross_entropy(logits.flatten(0, -2)",
        """        context.add_loss("z", 0.01 * logits.logsumexp(-1).square().mean())\n""",
    ),
]
SCRIPT = """
import json, sys
import torch
import data, parallel, train, trainer
from config import Config
from training.resolve import resolve_config, start_training

for name, settings in json.loads(sys.argv[1]).items():
    train.train(**settings | {"out": name}, quiet=True)
    config = resolve_config(Config(**settings))
    with parallel.init_process_group("cpu"):
        model, optimizers = start_training(config)
        next(trainer.run_steps(model, optimizers, config, data.load_corpus(config)))
        gradients = [parallel.to_plain_tensor(x.grad) for x in model.parameters()]
        if parallel.get_rank() == 0:
            torch.save(gradients, f"{name}/gradients.pt")
"""


def compute_reference():
    """The first step's gradients and logged values, from hooks on the unedited model."""
    config = resolve_config(CONFIG)
    model, _ = start_training(config)
    ups, gates = [], []
    for layer in model.modules():
        if isinstance(layer, layers.SwiGLU):
            layer.up.register_forward_hook(lambda module, x, y: ups.append(y))
            layer.gate.register_forward_hook(lambda module, x, y: gates.append(y))
    batch = torch.from_numpy(batches.get_train_batch(data.load_corpus(config), config, 0))
    logits = model.logits(batch[:, :-1])
    terms = {
        "loss": F.cross_entropy(logits.mT, batch[:, 1:]),
        "activity": sum(0.1 * y.square().mean() for y in ups),
        "z": 0.01 * logits.logsumexp(-1).square().mean(),
    }
    gradients = torch.autograd.grad(sum(terms.values()), list(model.parameters()))
    return list(gradients), {name: x.item() for name, x in (terms | {"mean_gate": torch.stack(gates).mean()}).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "process_count, variants",
    [
        (1, {"accumulated": dict(micro_batch=3), "compiled": dict(recompute=True, compile=True)}),
        (2, {"ddp": dict(micro_batch=3, recompute=True), "fsdp": dict(micro_batch=3, fsdp=True, recompute=True)}),
    ],
)
def test_extra_losses_reach_the_gradients_and_the_log_but_not_the_losses(tmp_path, process_count, variants):
    checkout = copy_checkout(tmp_path / "checkout")
    for name, anchor, text in EDITS:
        source = (checkout / name).read_text("utf-8")
        assert source.count(anchor) == 1
        (checkout / name).write_text(source.replace(anchor, text + anchor), "utf-8")
    (checkout / "script.py").write_text(SCRIPT)
    jobs = json.dumps({name: asdict(replace(CONFIG, **changes)) for name, changes in variants.items()})
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={process_count}"]
    subprocess.run([sys.executable, *launcher, "script.py", jobs], cwd=checkout, check=True, timeout=400)

    expected_gradients, expected_values = compute_reference()
    for name in variants:
        gradients = torch.load(checkout / name / "gradients.pt")
        torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-6)
        log = read_log(checkout / name)
        assert {key: log[0][key] for key in expected_values} == pytest.approx(expected_values, abs=1e-5)
        assert all(expected_values.keys() <= line.keys() for line in log)
        windows = torch.from_numpy(batches.get_val_batch(data.load_corpus(CONFIG), CONFIG))
        cross_entropy = F.cross_entropy(load_model(checkout / name).logits(windows[:, :-1]).mT, windows[:, 1:])
        assert log[-1]["val_loss"] == pytest.approx(cross_entropy.item(), abs=1e-5)


def test_metric_cannot_replace_a_value_of_the_log(tmp_path, monkeypatch):
    class Clashing(layers.SwiGLU):
        def forward(self, x, context):
            context.log("loss", x.mean())
            return super().forward(x, context)

    monkeypatch.setitem(BLOCKS, "X", [[Clashing]])
    with pytest.raises(UserError, match="already has a value named 'loss'"):
        train(make_tiny_config(arch="X", out=tmp_path), quiet=True)
