"""The optimizers (AdamW, SGD, Sophia, Muon) and the LR schedules.

At each step a tensor's LR is  η × the schedule × its group's factor,  and param.py decides the
factors. Each optimizer updates a whole group per call, with no GPU synchronization, so a CUDA graph
can capture the step.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

import param
from config import Config, UserError


def get_lr_multiplier(step: int, config: Config) -> float:
    """The schedule: the fraction of the peak LR at a step, counted from 0."""
    warmup_steps = get_warmup_steps(config)
    warmup = (step + 1) / warmup_steps if step < warmup_steps else 1.0
    if config.schedule == "wsd":  # warmup, stable, decay. In a short run the two ramps intersect
        return min(warmup, (config.steps - step) / get_cooldown_steps(config))
    if config.schedule == "constant" or step < warmup_steps:
        return warmup
    angle = math.pi * (step - warmup_steps) / (config.steps - warmup_steps)
    return (1 + math.cos(angle)) / 2


def get_warmup_steps(config: Config) -> int:
    if config.warmup is not None:
        return round(config.warmup * config.steps)
    if config.warmup_steps is not None:
        return config.warmup_steps
    return round((0.2 if config.schedule == "wsd" else 0.05) * config.steps)


def get_cooldown_steps(config: Config) -> int:
    return max(1, round(config.cooldown * config.steps))


def get_scheduled_lr(step: int, config: Config) -> float:
    return param.get_base_lr(config) * get_lr_multiplier(step, config)


def set_lr(optimizers: list[Optimizer], config: Config, step: int) -> None:
    scheduled_lr = get_scheduled_lr(step, config)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            lr = scheduled_lr * param.get_lr_factor(group, config, step)
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr


def make_optimizers(model: nn.Module, config: Config, base_model: nn.Module | None = None) -> list[Optimizer]:
    """One optimizer, or two under Muon: AdamW updates the tensors that are not hidden matrices."""
    groups = param.build_param_groups(model, config, base_model)
    device = next(model.parameters()).device
    for group in groups:  # a CUDA graph freezes a float, but reads a tensor on each replay
        group["lr"] = torch.zeros((), device=device) if device.type == "cuda" and not config.fsdp else 0.0

    def build_adamw(groups: list[dict]) -> AdamW:
        betas = config.beta1, config.beta2
        return AdamW(groups, betas=betas, eps=config.eps, fused=True, capturable=config.cuda_graph)

    if config.optimizer == "adamw":
        return [build_adamw(groups)]
    if config.optimizer == "sgd":
        return [SGD(groups, momentum=config.momentum, fused=not config.fsdp)]
    if config.optimizer == "sophia":
        return [Sophia(groups, config.tokens_per_step)]
    if config.optimizer == "muon":
        muon_groups = [group for group in groups if group["muon"]]
        adamw = build_adamw([group for group in groups if not group["muon"]])
        if not muon_groups:
            return [adamw]
        dtype = torch.bfloat16 if config.dtype == "bfloat16" else None
        return [adamw, Muon(muon_groups, dtype, config.muon_momentum, config.even_rows, config.muon_steps)]
    raise UserError(f"--optimizer {config.optimizer} is not implemented: add it to make_optimizers in optim.py")


class Muon(Optimizer):
    """Muon (Jordan et al., 2024), for matrices:  W ← W - lr · orthogonalize(momentum).

    A few singular values dominate a gradient. Muon sets them all to about 1, so all directions get
    equal updates.
    """

    def __init__(
        self,
        groups: list[dict],
        dtype: torch.dtype | None,
        momentum: float = 0.95,
        even_rows: bool = False,
        iteration_count: int = 5,
    ):
        super().__init__(groups, {})
        self.dtype = dtype  # of the matmuls; None for the weights' dtype
        self.momentum = momentum
        self.even_rows = even_rows
        self.iteration_count = iteration_count

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in iterate_active_groups(self):
            gradients = [tensor.grad for tensor in group["params"]]
            momenta = get_state(self, group, "momentum")
            # m ← β·m + (1 - β)·g. The Nesterov update is then β·m + (1 - β)·g.
            torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
            updates = list(torch._foreach_mul(momenta, self.momentum))
            torch._foreach_add_(updates, gradients, alpha=1 - self.momentum)

            updates_by_shape = defaultdict(list)  # each shape is orthogonalized as a batch
            for update in updates:
                updates_by_shape[update.shape].append(update)
            for matrices in updates_by_shape.values():
                self.map_matrices(partial(self.transform_batch, is_stacked=group.get("stacked", False)), matrices)
            apply_update(group, updates)

    def transform_batch(self, batch: Tensor, is_stacked: bool) -> Tensor:
        x = batch.flatten(0, -3) if is_stacked else batch.flatten(2)  # experts, or a conv's kernel
        x = orthogonalize(x, self.dtype, self.iteration_count)
        return (normalize_rows(x) if self.even_rows else x).view_as(batch)

    def map_matrices(self, function: Callable[[Tensor], Tensor], matrices: list[Tensor]) -> None:
        """In place. With several processes, trainer.py replaces this to divide the work."""
        torch._foreach_copy_(matrices, function(torch.stack(matrices)).unbind())


# A Newton-Schulz iteration (a, b, c) maps each singular value s to a·s + b·s³ + c·s⁵.
NEWTON_SCHULZ_COEFFICIENTS = {
    5: [(3.4445, -4.7750, 2.0315)] * 5,  # Jordan's: maps 0.002 ≤ s ≤ 1 to between 0.68 and 1.21
    # It maps 0.005 ≤ s ≤ 1 to 1 ± 0.52.
    3: [(8.14, -23.0368, 16.3967), (3.8518, -2.764, 0.5084), (3.1586, -2.2837, 0.4577)],
}


def orthogonalize(x: Tensor, dtype: torch.dtype | None, iteration_count: int) -> Tensor:
    """Map the singular values to about 1, by matmuls in `dtype`. x is (matrices, rows, columns)."""
    is_wide = x.shape[1] <= x.shape[2]  # use the smaller Gram matrix: x xᵀ or xᵀx
    frobenius_norm = x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(dtype) / frobenius_norm.to(dtype)  # now no singular value exceeds 1
    for a, b, c in NEWTON_SCHULZ_COEFFICIENTS[iteration_count]:
        gram = x @ x.mT if is_wide else x.mT @ x
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a) if is_wide else torch.baddbmm(x, x, polynomial, beta=a)
    return x


def normalize_rows(x: Tensor) -> Tensor:
    """Equalize the row norms, keeping the total: a tall orthogonal matrix's are very unequal."""
    short_dim = 2 if x.shape[1] >= x.shape[2] else 1
    squared_norms = (x * x).sum(short_dim, keepdim=True)
    mean_squared_norm = squared_norms.mean((1, 2), keepdim=True)
    return x * (mean_squared_norm / squared_norms.clamp(min=1e-14)).sqrt()


class Sophia(Optimizer):
    """SophiaG (Liu et al., 2023): θ ← θ - lr · clip(m / (ρ · tokens_per_step · h), ±1).

    m is the momentum, and h estimates the Hessian's diagonal, so directions of low curvature get
    larger updates.
    """

    BETA1 = 0.965
    BETA2 = 0.99
    RHO = 0.04
    HESSIAN_INTERVAL = 10  # steps

    def __init__(self, groups: list[dict], tokens_per_step: int):
        super().__init__(groups, {})
        self.tokens_per_step = tokens_per_step

    @torch.no_grad()
    def update_hessian(self, sampled_gradients: dict[Tensor, Tensor]) -> None:
        """h ← β₂·h + (1 - β₂)·ĝ², where ĝ is the gradient for labels sampled from the model."""
        for group in self.param_groups:
            gradients = [sampled_gradients[tensor] for tensor in group["params"]]
            hessians = get_state(self, group, "hessian")
            torch._foreach_mul_(hessians, self.BETA2)
            torch._foreach_addcmul_(hessians, gradients, gradients, 1 - self.BETA2)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        scale = self.RHO * self.tokens_per_step
        for group in iterate_active_groups(self):
            momenta = get_state(self, group, "momentum")
            torch._foreach_lerp_(momenta, [x.grad for x in group["params"]], 1 - self.BETA1)
            curvatures = torch._foreach_add(get_state(self, group, "hessian"), 1e-15 / scale)
            updates = list(torch._foreach_div(momenta, curvatures))
            torch._foreach_div_(updates, scale)
            torch._foreach_clamp_min_(updates, -1.0)
            torch._foreach_clamp_max_(updates, 1.0)
            apply_update(group, updates)


def iterate_active_groups(optimizer: Optimizer) -> Iterator[dict]:
    """Each group, restricted to the parameters that have a gradient, as torch's optimizers do."""
    for group in optimizer.param_groups:
        if tensors := [tensor for tensor in group["params"] if tensor.grad is not None]:
            yield group | {"params": tensors}


def get_state(optimizer: Optimizer, group: dict, name: str) -> list[Tensor]:
    """The state tensor `name` of each parameter, initialized to zero."""
    for tensor in group["params"]:
        if name not in optimizer.state[tensor]:
            optimizer.state[tensor][name] = torch.zeros_like(tensor)
    return [optimizer.state[tensor][name] for tensor in group["params"]]


def apply_update(group: dict, updates: list[Tensor]) -> None:
    """θ ← (1 - lr·decay)·θ - lr·update. Modifies `updates` in place."""
    lr = group["lr"]
    if group["weight_decay"]:
        torch._foreach_mul_(group["params"], 1 - lr * group["weight_decay"])
    torch._foreach_mul_(updates, lr)
    torch._foreach_sub_(group["params"], updates)
