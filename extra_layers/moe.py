"""E: a mixture of experts (MoE), as in DeepSeek-V3. layers.py defines the shapes' letters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config, UserError
from layers import Context, Linear, SwiGLU, divide_exactly
from ops.layout import upcast_to_float32

ALIGNMENT = 8  # F.grouped_mm needs rows that are multiples of 16 bytes
BALANCE_WEIGHT = 0.01  # small, so that the biases' gradients barely count in the clipped norm


class MoE(nn.Module):
    """Each token passes through one shared MLP, and through k of the E experts' MLPs.

    score = sigmoid(router(x)),  scaled to a mean of ½ over the experts
    y = shared(x) + Σ score_e · expert_e(x),  over the k experts with the highest score + bias

    The k + 1 MLPs divide the hidden size of a T block's MLP, so both blocks cost the same FLOPs.
    """

    roles = {
        "router": "router",
        "bias": "balance",
        "gate": "hidden",
        "up": "hidden",
        "down": "output",
        "shared.down": "output",
    }

    def __init__(self, config: Config):
        super().__init__()
        d = config.width
        E = config.experts
        self.k = config.active_experts
        if self.k > E:
            raise UserError(f"--active-experts {self.k} exceeds --experts {E}")
        divide_exactly(d, ALIGNMENT, "an E block needs a --width that 8 divides")
        total_size = round(2.75 * d)
        hidden_size = ALIGNMENT * max(1, round(total_size / (self.k + 1) / ALIGNMENT))

        self.router = Linear(d, E)
        self.bias = nn.Parameter(torch.zeros(E))
        self.shared = SwiGLU(config, max(ALIGNMENT, total_size - self.k * hidden_size))
        self.gate = nn.Parameter(torch.empty(E, hidden_size, d))
        self.up = nn.Parameter(torch.empty(E, hidden_size, d))
        self.down = nn.Parameter(torch.empty(E, d, hidden_size))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        tokens = x.flatten(0, 1)  # (n, d), with n = b·l
        log_scores = F.logsigmoid(upcast_to_float32(self.router(tokens)))  # (n, E)
        # Unscaled, the scores would all shrink toward 0, where the biases cannot balance them.
        scores = log_scores.softmax(1) * (len(self.bias) / 2)
        choices = (scores + self.bias).topk(self.k).indices  # (n, k)
        expert_indices = torch.arange(len(self.bias), device=x.device)
        counts = (choices.view(-1, 1) == expert_indices).sum(0)  # each expert's tokens: (E,)

        # The gradient of this term is each expert's excess load, and it reaches only the biases. So
        # the optimizer lowers the bias of an overloaded expert, by the same amount on every rank.
        load = counts / choices.numel()
        excess_load = load - load.mean()
        context.add_loss("balance", BALANCE_WEIGHT * (self.bias * excess_load).sum())
        context.log("max_load", load.max() / load.mean())

        # Sort the n·k copies of the tokens by expert, so that each expert's rows are consecutive.
        order = choices.flatten().argsort(stable=True)
        outputs = self.run_experts(tokens.index_select(0, order // self.k), counts)
        outputs = outputs.index_select(0, order.argsort()).unflatten(0, (-1, self.k))  # (n, k, d)
        y = (outputs * scores.gather(1, choices)[:, :, None].to(x.dtype)).sum(1)
        return self.shared(x, context) + y.view_as(x)

    def run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        """A SwiGLU in which the first counts[0] rows use expert 0, the next ones expert 1, …"""
        gate = multiply_groups(rows, self.gate, counts)
        up = multiply_groups(rows, self.up, counts)
        return multiply_groups(F.silu(gate) * up, self.down, counts)


def multiply_groups(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Each group of `rows`, (n, in), times its own matrix of `weights`, (E, out, in)."""
    weights = weights.to(rows.dtype)  # autocast does not cast for F.grouped_mm
    if rows.dtype == torch.float64 or rows.is_mps:  # F.grouped_mm supports neither
        groups = zip(rows.split(counts.tolist()), weights, strict=True)
        return torch.cat([group @ weight.T for group, weight in groups])
    return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0).int())
