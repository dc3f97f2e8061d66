"""Each tensor's initialization, learning rate (LR) and weight decay. Every such rule is here.

The problem: Adam changes every weight by about its LR, and a layer's output sums d of those
changes. So the same LR changes the output of a model twice as wide twice as much, and the optimal
LR decreases as the model grows. A *scheme* gives each type of tensor its own initialization and its
own multiple of one base LR, η. Under a good scheme the optimal η is the same at every size, so it
can be tuned on a small model. docs/why.md has the details.

d is the width, N_u the SSM's inner width, and N_x its state size. LRs are in units of η.
"""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

from config import SWITCHES, Config, UserError
from layers import Attention
from roles import REPARAMETRIZED_SUFFIX, Role, check_unnormalized_outputs, find_roles, get_parent_module

# η for each optimizer: under the schemes that scale with the width, and under sp at width 256.
DEFAULT_LR = {"adamw": (1.0, 0.003), "sgd": (30.0, 0.3), "sophia": (0.1, 0.001), "muon": (1.0, 0.01)}
BALANCE_LR = 0.005  # of the biases that balance an MoE's load, whatever η is
MUON_RATIO = 0.04  # measured: Muon's and AdamW's tensors are then both near their optima at η = 1


def schemes(config: Config, N_u: int = 1, N_x: int = 1) -> dict[str, dict[str, float]]:
    """Each scheme's rules. `<role>_init` is a standard deviation, and `<role>_lr` an LR.

    A role with no `<role>_lr` uses `lr`. `a | b` is the scheme a with the overrides b.
    """
    d = config.width
    head_dim = config.head_dim

    # The standard parameterization: initial activations of order 1, and one LR for all tensors.
    sp = dict(
        lr=1,
        muon=1,  # the LR of the matrices that Muon updates, under --optimizer muon
        hidden_init=d**-0.5 if config.hidden_init == "variance" else 1 / d,
        embedding_init=d**-0.5,
        head_init=d**-0.5,
        router_init=1 / d,  # an MoE starts with equal scores, so its biases can balance it at once
        attention_scale=head_dim**-0.5,
        tied_logit_scale=1,
    )

    # μP, as in the hybrid study. Derived: dividing the LR by d cancels the sum over d inputs.
    mup = sp | dict(
        lr=1 / d,
        muon=MUON_RATIO,  # Muon's update has the same effect at any width, so it needs no 1/d
        embedding_init=1,
        embedding_lr=1,  # a token reads one row of the embedding, so there is no sum to cancel
        head_init=0,
        tied_logit_scale=1 / d,  # a tied head has the embedding's LR, so 1/d scales its output
    )

    # The hybrid study's block-wise schemes: mup, with SSM theory's rules for Mamba-1's A, B and C.
    # Their LRs can be of order 1, at which weight decay would drive B and C to zero.
    ssm = dict(B_init=(N_x / N_u) ** 0.5, C_init=(N_x * N_u) ** -0.5, B_decay=0, C_decay=0)
    exact = dict(A_lr=N_u / 512, B_lr=(512 / N_u) ** 0.5, C_lr=(512 / N_u) ** 0.5 / N_x)
    approximate = dict(A_lr=1 / N_u, B_lr=N_x**0.5 / N_u, C_lr=1 / (N_x * N_u**0.5))

    # The embedding study's two baselines. Its "SP" divides every LR by d, even the embedding's. Its
    # μP is the textbook's. They differ in four rules, and it finds that the embedding's LR is the
    # one that matters.
    scaled = dict(embedding_lr=1 / d, norm_lr=1 / d, head_init=d**-0.5, attention_scale=head_dim**-0.5)
    textbook = dict(embedding_lr=1, norm_lr=1 / config.base_width, head_init=1 / d, attention_scale=1 / head_dim)

    # Ours, for --recipe fast: mup with each role at its own optimal LR. The constants are measured.
    tuned = dict(
        muon=0.065 * (64 / d) ** 0.25,  # measured: more of a wider matrix's directions are noise
        embedding_lr=0.33,
        head_init=d**-0.5,  # with a zero head, no gradient reaches the blocks in the first step
        head_lr=2 / d,
        head_decay=0,
        # Derived: a gain or a bias affects one channel, so there is no sum to cancel.
        norm_lr=0.02,
        small_lr=0.02,
        A_lr=0.02,
    )

    return {
        "sp": sp,
        "mup": mup,
        "blockwise": mup | ssm | exact,
        "blockwise-approx": mup | ssm | approximate,
        "blockwise-approx-large-a": mup | ssm | approximate | dict(A_lr=N_u),
        "sp-scaled": mup | scaled,
        "mup-textbook": mup | textbook,
        "sp-embd": mup | scaled | dict(embedding_lr=1),
        "mup-no-embd": mup | textbook | dict(embedding_lr=1 / d),
        "mup-tuned": mup | tuned,
    }


PROJECTION_ROLES = ("hidden", "dt", "B", "C")
SCHEME_KEYS = (
    r"lr|muon|attention_scale|tied_logit_scale|(embedding|hidden|head|norm|small|router|A|B|C|dt)_(init|lr|decay)"
)


class Rule(NamedTuple):
    role: str
    std: float | None  # None: keep the layer's own initialization
    lr: float  # in units of η
    decay: float  # each step multiplies the tensor by 1 - decay × its LR
    muon: bool
    is_stacked: bool  # Muon orthogonalizes each matrix of a stack separately


# The reference run, at which the factors for depth, batch size and step count are 1.
REFERENCE_DEPTH = 4
REFERENCE_BATCH = 1024  # tokens
REFERENCE_STEPS = 400


def get_rule(name: str, tensor: Tensor, tensor_role: Role, config: Config) -> Rule:
    role = "hidden" if tensor_role.name == "output" else tensor_role.name
    # --expand may differ from block to block, so N_u and N_x come from the tensor's own shape.
    N_u = N_x = 1
    if role in ("A", "B", "C") and tensor.ndim == 2:
        N_u, N_x = tensor.shape if role == "A" else tensor.shape[::-1]
    scheme = get_scheme(config, N_u, N_x)
    if "B_lr" in scheme and ((role == "A" and tensor.ndim != 2) or name.endswith(".angles.weight")):
        raise UserError(f"--scheme {config.scheme} has no meaning for this model: its rules are for Mamba-1 alone")

    # 1. The scheme's own rules.
    std = scheme.get(f"{role}_init", scheme["hidden_init"] if role in PROJECTION_ROLES else None)
    lr = scheme.get(f"{role}_lr", scheme["lr"])
    if role == "embedding":  # derived: an input layer that sums n inputs is a table, divided by √n
        std = scheme["embedding_init"] / tensor_role.input_count**0.5
        lr /= tensor_role.input_count**0.5
    if name.endswith("bigram_embedding.weight"):  # measured: rare bigrams' gradients are noise
        std = 0.0
        lr *= 0.3
    if ".lora_B." in name:  # an adapter starts as the identity
        std = 0.0

    # 2. Muon's update is orthogonal. Derived: √(fan_out / fan_in) changes the outputs by the same
    #    amount whatever the shape. The hybrid study uses η itself, and only scales tall matrices.
    uses_muon = config.optimizer == "muon" and role == "hidden"
    shape_factor = 1.0
    if uses_muon:
        aspect_ratio = tensor_role.fan_out / tensor_role.fan_in
        shape_factor = aspect_ratio**0.5 if config.muon_recipe == "transfer" else max(1, aspect_ratio) ** 0.5
        lr = shape_factor * (scheme["muon"] if config.muon_recipe == "transfer" else 1)

    # Rules 3 to 5 belong to the fast recipe. Under `paper` their three exponents are 0.

    # 3. Depth (derived). Every layer adds to the stream, so twice the layers each add half as much.
    if tensor_role.name == "output":
        lr *= (REFERENCE_DEPTH / config.depth) ** config.depth_power
        if config.zero_out:  # measured: every block is initially the identity, at any depth
            std = 0.0

    # 4. Batch (measured up to 9,216 tokens). A less noisy gradient tolerates a larger LR.
    lr *= (config.tokens_per_step / REFERENCE_BATCH) ** config.batch_power

    # 5. Step count (measured up to 4,000 steps). A longer run has a smaller optimal LR.
    steps = config.horizon or config.steps
    lr *= (REFERENCE_STEPS / steps) ** config.steps_power

    # 6. Weight decay, on the projections and the head.
    decay = 0.0
    if role in (*PROJECTION_ROLES, "head") and config.optimizer != "sgd":
        decay = config.weight_decay * scheme.get(f"{role}_decay", 1)
    if config.decay_rule == "coupled":  # the hybrid study's
        decay /= shape_factor  # as in Muon's own code, it scales the update and not the decay
    elif config.decay_rule == "independent":  # the embedding study's
        decay /= lr
    else:  # timescale (measured): at λ = 0.1 a weight decays by e over the run, at any LR
        decay *= 10 / steps / (lr * get_base_lr(config))

    if role == "balance":  # SGD's steps are proportional to the gradient, which is small
        lr = BALANCE_LR * (100 if config.optimizer == "sgd" else 1) / get_base_lr(config)
    if role == "embedding" and config.freeze_embedding:
        lr = 0.0
    elif not tensor.requires_grad:  # such as fixed positions, or the base weights under LoRA
        std = None
        lr = 0.0
    if std == 0 and re.search(REPARAMETRIZED_SUFFIX, name):
        raise UserError(f"{name} must start at zero, which its reparametrization cannot: remove that")
    return Rule(role, std, lr, decay, uses_muon, uses_muon and tensor_role.is_stacked)


def get_scheme(config: Config, N_u: int = 1, N_x: int = 1) -> dict[str, float]:
    """The rules of `config.scheme`, overridden by the embedding study's four switches."""
    table = schemes(config, N_u, N_x)
    if config.scheme not in table:
        raise UserError(f"--scheme {config.scheme}: choose from {', '.join(table)}")
    scheme = dict(table[config.scheme])
    for key in scheme:
        if not re.fullmatch(SCHEME_KEYS, key):
            raise UserError(f"the scheme {config.scheme} in param.py sets {key}, which is not a valid scheme key")
    for switch in SWITCHES:
        source = getattr(config, switch)
        if source != "scheme":
            scheme[switch] = table["sp-scaled" if source == "sp" else "mup-textbook"][switch]
    return scheme


def rules(model: nn.Module, config: Config, base_model: nn.Module | None = None) -> dict[str, Rule]:
    """A rule for each tensor of any model. `base_model` is that model at another width."""
    roles = find_roles(model, config, base_model)
    return {name: get_rule(name, x, roles[name], config) for name, x in model.named_parameters()}


def initialise(model: nn.Module, config: Config, base_model: nn.Module | None = None) -> None:
    if config.zero_out or config.depth_power:
        check_unnormalized_outputs(model, find_roles(model, config, base_model))
    for name, rule in rules(model, config, base_model).items():
        initialize_tensor(model, name, rule, config)


@torch.no_grad()
def initialize_tensor(model: nn.Module, name: str, rule: Rule, config: Config) -> None:
    tensor = model.get_parameter(name)
    tensor.requires_grad_(rule.lr > 0)
    if rule.std is not None:
        tensor.normal_(0, rule.std)
        padding_index = getattr(get_parent_module(model, name), "padding_idx", None)
        if padding_index is not None and name.endswith("weight"):
            tensor[padding_index] = 0
    # q·k then detects equal tokens from the start. Measured: it helps only in short runs.
    if config.mimetic_init and name.endswith(".k.weight"):
        layer = model.get_submodule(name.removesuffix(".k.weight"))
        if isinstance(layer, Attention):
            q_by_kv_head = layer.q.weight.view(len(tensor) // layer.head_dim, -1, tensor.shape[1])
            tensor.copy_(q_by_kv_head[:, : layer.head_dim].flatten(0, 1))


def build_param_groups(model: nn.Module, config: Config, base_model: nn.Module | None = None) -> list[dict]:
    """The optimizer's parameter groups: one per combination of LR `factor` and weight decay."""
    groups: dict[tuple, dict] = {}
    for tensor, rule in zip(model.parameters(), rules(model, config, base_model).values(), strict=True):
        if rule.lr > 0:
            options = dict(factor=rule.lr, weight_decay=rule.decay, muon=rule.muon, stacked=rule.is_stacked)
            options["embedding"] = rule.role == "embedding"
            group = groups.setdefault(tuple(options.values()), {"params": [], **options})
            group["params"].append(tensor)
    return list(groups.values())


def get_lr_factor(group: dict, config: Config, step: int) -> float:
    """A group's LR in units of η. Only --switch-step makes it depend on the step."""
    if group["embedding"] and config.switch_step is not None and step >= config.switch_step:
        was_width_scaled = get_scheme(config).get("embedding_lr") == 1 / config.width
        return group["factor"] * config.width if was_width_scaled else group["factor"] / config.width
    return group["factor"]


def attention_scale(config: Config) -> float:
    return get_scheme(config)["attention_scale"]


def logit_scale(config: Config) -> float:
    return get_scheme(config)["tied_logit_scale"] if config.tie else 1.0


def get_base_lr(config: Config) -> float:
    """η: `config.lr`, or the default if it is unset, as it may be for an external model."""
    return config.lr or get_default_lr(config)


def get_default_lr(config: Config) -> float:
    if config.optimizer not in DEFAULT_LR:
        raise UserError(f"--optimizer {config.optimizer} has no default LR: add one to DEFAULT_LR in param.py")
    scaled_lr, unscaled_lr = DEFAULT_LR[config.optimizer]
    if get_scheme(config)["lr"] == 1:  # the scheme does not divide the LR by the width, so η must
        width_factor = 1 if config.optimizer == "sgd" else 256 / config.width
        return get_grid_lr(get_grid_index(unscaled_lr * width_factor))
    if config.optimizer == "muon" and config.muon_recipe == "study":
        return 0.01
    return scaled_lr


def get_grid_lr(index: int) -> float:
    """…, 0.1, 0.3, 1, 3, 10, …: the LRs of defaults, grids and searches. Index 0 is 1."""
    return float(f"{3 if index % 2 else 1}e{index // 2}")


def get_grid_index(lr: float) -> int:
    return round(2 * math.log10(lr))
