"""Each tensor's role in a model: ours, transformers', or your own. param.py has each role's rules.

A role comes from the first of these that applies:

1. `roles`, a dict on the model or any of its modules, from a module, a tensor or a glob to a role.
2. The type of the tensor's module, and the tensor's name.
3. Which of its dimensions differ in `base_model`, the same model at another width.
4. Its shape alone, if that is unambiguous. Otherwise it is an error.
"""

import inspect
import math
import re
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from config import Config, UserError

# `output` is a hidden matrix that writes to the stream. `small` is a bias, gate or depthwise conv.
ROLE_NAMES = ("embedding", "hidden", "output", "head", "norm", "small", "router", "balance", "A", "B", "C", "dt")
SSM_ROLES = {"B": "B", "C": "C"} | dict.fromkeys("dt dt_down dt_up dt_proj beta rate blend angles".split(), "dt")
HEAD_NAMES = r"(lm_)?head\.weight"
INPUT_PROJECTION_NAMES = r"(q|k|v|query|key|value)(_proj)?"
OUTPUT_NAMES = r"out|down|(o|out|down)_proj"
# Only in a repeated layer.
OTHER_OUTPUT_NAMES = r"o|wo|w2|(c_)?proj|fc2|linear2|dense(_4h_to_h)?|output|(to|w|fc)_out"
TABLE_NAMES = r"(.*_)?(pos|positions?|positional|pe|wpe|emb|embed|embeddings?|tokens?)(_.*)?"
# Of weight norm and spectral norm.
REPARAMETRIZED_SUFFIX = r"parametrizations\.weight\.original1?$|weight_(v|orig)$"
ROLES_EXAMPLE = 'set, for example, model.roles = {"encoder": "embedding", "output": "head"}'
CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Role(NamedTuple):
    name: str
    fan_out: int = 1
    fan_in: int = 1
    is_stacked: bool = False  # the leading dimensions index separate matrices, such as experts
    input_count: float = 1  # of an embedding: the inputs that it sums, or the square of its scale
    is_declared: bool = False


class AmbiguousRoleError(UserError):
    """`base_model` would resolve it."""


def find_roles(model: nn.Module, config: Config, base_model: nn.Module | None = None) -> dict[str, Role]:
    """Tensor name → role, in the order of `model.parameters()`."""
    declared = find_declared_roles(model)
    tables = [x.weight for x in model.modules() if isinstance(x, nn.Embedding)]
    tables += [model.get_parameter(name) for name, role in declared.items() if role == "embedding"]
    if tables and not any(config.width in table.shape for table in tables):
        raise UserError(f"width {config.width} does not match the model, whose embedding is {tuple(tables[0].shape)}")
    try:
        roles = {
            name: find_role(model, name, declared.get(name), config, base_model) for name, _ in model.named_parameters()
        }
    except AmbiguousRoleError:
        if not hasattr(model, "build_base_model"):  # our own model has this
            raise
        return find_roles(model, config, model.build_base_model())  # type: ignore[operator]
    check_sizes(model, roles, config, base_model)
    mark_head(model, roles, config, base_model)
    mark_output_projections(model, roles, config)
    return roles


def find_role(model: nn.Module, name: str, declared: str | None, config: Config, base_model: nn.Module | None) -> Role:
    tensor = model.get_parameter(name)
    module = get_parent_module(model, name)
    role = describe_matrix(tensor, module)
    role_name = declared or get_role_by_type(re.sub(REPARAMETRIZED_SUFFIX, "weight", name), tensor, module)
    if role_name == "embedding":
        role = role._replace(input_count=measure_embedding_scale(module) ** 2)
    if declared or role_name not in ("hidden", None) or not tensor.requires_grad:
        return role._replace(name=role_name or "small", is_declared=bool(declared))

    description = f"cannot infer the role of {name}, of shape {tuple(tensor.shape)}"
    advice = f'set roles = {{"{name.rpartition(".")[2]}": ROLE}} on its module, from {", ".join(ROLE_NAMES)}'
    if base_model is None:
        if is_clearly_hidden(role, tensor, bool(role_name), config):
            return role._replace(name="hidden")
        raise AmbiguousRoleError(f"{description}: pass base_model, the same model at another width, or {advice}")

    base_role = describe_matrix(get_base_tensor(base_model, name), module)
    has_growing_input = role.fan_in != base_role.fan_in
    has_growing_output = role.fan_out != base_role.fan_out
    if role_name is None and has_growing_input != has_growing_output:  # x @ W, x @ W.T, or W[index]
        if (role.fan_out, role.fan_in) == (config.seq_len, config.width) and has_growing_input:
            return role._replace(name="embedding")  # of the positions
        raise UserError(f"{description}, because its layout is unknown: {advice}")
    if has_growing_input:  # a sum over a dimension that grows
        return role._replace(name="hidden")
    if has_growing_output:  # an input layer
        return role._replace(name="embedding", input_count=role.fan_in)
    return role._replace(name="small")


def is_clearly_hidden(role: Role, tensor: Tensor, has_known_layout: bool, config: Config) -> bool:
    """At one width. A fan-in below it may be a fixed rank, and `seq_len` rows may be positions."""
    if has_known_layout:
        return role.fan_in >= config.width
    sizes = tensor.shape[-2:]
    may_be_table = config.seq_len == sizes[0] != config.width and tensor.numel() == sizes.numel()
    return config.width in sizes and all(size % config.width == 0 for size in sizes) and not may_be_table


def measure_embedding_scale(module: nn.Module) -> float:
    """The factor by which a subclass of nn.Embedding multiplies its rows, as Gemma's does."""
    if isinstance(module, nn.Embedding) and type(module).forward is not nn.Embedding.forward:
        with suppress(Exception), torch.no_grad():  # it may take other arguments, or be on `meta`
            ones = module.weight.new_ones(2, module.embedding_dim)
            index = torch.ones(1, 1, dtype=torch.long, device=ones.device)
            return functional_call(module, {"weight": ones}, index).mean().item() or 1
    return 1


def get_parent_module(model: nn.Module, tensor_name: str) -> nn.Module:
    return model.get_submodule(re.sub(REPARAMETRIZED_SUFFIX, "weight", tensor_name).rpartition(".")[0])


def find_declared_roles(model: nn.Module) -> dict[str, str]:
    """Apply each module's `roles`. Outer modules override inner ones, and later keys earlier."""
    declared = {}
    for prefix, module in reversed(list(model.named_modules())):
        # Not a submodule of that name, nor a wrapped model's attribute.
        module_roles = inspect.getattr_static(module, "roles", {})
        for key, role in module_roles.items():
            if role not in ROLE_NAMES:
                raise UserError(f"roles[{key!r}] is {role!r}: choose from {', '.join(ROLE_NAMES)}")
            names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
            matches = [x for x in names if fnmatchcase(x, key) or fnmatchcase(x, f"{key}.*")]
            if not matches:
                raise UserError(f"the key {key!r} of {type(module).__name__}.roles matches no tensor or module")
            for name in matches:  # a module or a glob does not turn biases and gains into matrices
                if name == key or module.get_parameter(name).ndim > 1 or role in ("norm", "small", "A"):
                    declared[f"{prefix}.{name}".lstrip(".")] = role
    return declared


def get_role_by_type(name: str, tensor: Tensor, module: nn.Module) -> str | None:
    module_name, _, attribute = name.rpartition(".")
    if attribute == "A_log":
        return "A"
    if attribute == "weight":
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or module_name == "embedding":
            return "embedding"
        if tensor.ndim == 1 or isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("Norm"):
            return "norm"
        if isinstance(module, CONVS) and module.groups == module.in_channels > 1:  # depthwise
            return "small"
        if isinstance(module, nn.Bilinear):  # it sums d² terms, for which there is no rule
            raise UserError(f"{name} belongs to an nn.Bilinear, which has no scaling rule: give it one in model.roles")
        return SSM_ROLES.get(module_name.rpartition(".")[2], "hidden")
    is_vector = sum(size > 1 for size in tensor.shape) <= 1
    if "bias" in attribute or (is_vector and (tensor.ndim < 2 or is_in_repeated_layer(name))):
        return "small"
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase) or is_expert_stack(tensor, module):
        return "hidden"
    return "embedding" if re.fullmatch(TABLE_NAMES, attribute) else "small" if is_vector else None


def is_expert_stack(tensor: Tensor, module: nn.Module) -> bool:
    return tensor.ndim == 3 and "Experts" in type(module).__name__


def describe_matrix(tensor: Tensor, module: nn.Module) -> Role:
    """Its fan-out and fan-in. The layout is nn.Linear's, (…, out, in), with known exceptions."""
    if tensor.ndim < 2:
        return Role("")
    if isinstance(module, CONVS):
        out_count, in_count = tensor.shape[:2][:: -1 if module.transposed else 1]
        return Role("", out_count, in_count * math.prod(tensor.shape[2:]))
    fan_out, fan_in = tensor.shape[-2:]
    is_transposed = type(module).__name__ in ("Conv1D", "Llama4TextExperts") or getattr(module, "is_transposed", False)
    if is_transposed:  # all of these are transformers'
        fan_out, fan_in = fan_in, fan_out
    return Role("", fan_out, fan_in, is_stacked=tensor.ndim > 2)


def get_base_tensor(base_model: nn.Module, name: str) -> Tensor:
    try:
        return base_model.get_parameter(name)
    except AttributeError:
        raise UserError(f"base_model has no tensor {name}: it must differ from the model only in width") from None


def is_in_repeated_layer(name: str) -> bool:
    """True for blocks.0.mlp.weight, and false for head.weight or net.4.weight."""
    return any(part.isdigit() for part in re.sub(r"\.(weight|bias)$", "", name).split(".")[:-1])


def check_sizes(model: nn.Module, roles: dict[str, Role], config: Config, base_model: nn.Module | None) -> None:
    """Raise for a wrong `base_model`, or for an input layer that has the role `hidden`."""
    tensors = dict(model.named_parameters())
    if base_model is not None:
        if all(tensor.shape == get_base_tensor(base_model, name).shape for name, tensor in tensors.items()):
            raise UserError("base_model has the same shapes as the model: it needs another width")
        return

    # A hidden matrix reads the width, or a matrix's output, maybe fused with up to three gates.
    fan_outs = {role.fan_out / count for role in roles.values() if role.name == "hidden" for count in (1, 2, 3, 4)}
    for name in list_outer_matrices(roles):
        input_size = getattr(get_parent_module(model, name), "in_channels", roles[name].fan_in)
        if input_size % config.width and input_size not in fan_outs:
            raise UserError(f"cannot tell whether {name} is an input layer: pass base_model, or {ROLES_EXAMPLE}")


def list_outer_matrices(roles: dict[str, Role]) -> list[str]:
    """The matrices that might be an input layer or the head."""
    matrices = [name for name, x in roles.items() if x.name == "hidden" and not x.is_declared]
    return [name for name in matrices if not is_in_repeated_layer(name)]


def mark_head(model: nn.Module, roles: dict[str, Role], config: Config, base_model: nn.Module | None) -> None:
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    tied_names = [
        name
        for name, x in model.named_modules()
        if isinstance(x, nn.Linear) and any(x.weight is table for table in tables)
    ]
    is_tied = bool(tied_names)
    is_scaled = any(role.input_count != 1 and role.name == "embedding" for role in roles.values())
    if is_tied and (is_scaled or not config.tie):
        weight = f"model.{tied_names[0]}.weight"
        advice = f"untie it with {weight} = nn.Parameter({weight}.clone())"
        alternative = "" if is_scaled else ", or set tie and apply param.logit_scale"
        raise UserError(f"this model's head is tied to its embedding: {advice}{alternative}")
    if is_tied or any(role.name == "head" for role in roles.values()):
        return

    matrices = list_outer_matrices(roles)
    declared_head = getattr(model, "get_output_embeddings", lambda: None)()
    heads = [x for x in matrices if get_parent_module(model, x) is declared_head or re.fullmatch(HEAD_NAMES, x)]
    if not heads and not config.tie:
        if base_model is None:  # if the vocabulary size equals the width, only the position tells
            candidates = [x for x in matrices if roles[x].fan_out != config.width or x.count(".") == 1]
            heads = [x for x in candidates if any(len(table) == roles[x].fan_out for table in tables)][-1:]
        else:
            fixed = [x for x in matrices if len(model.get_parameter(x)) == len(base_model.get_parameter(x))]
            heads = [x for x in fixed if any(len(table) == roles[x].fan_out for table in tables)] or fixed[-1:]
    for name in heads:
        roles[name] = roles[name]._replace(name="head")

    has_embedding = any(role.name == "embedding" for role in roles.values())
    has_other_output = bool(matrices) and roles[matrices[-1]].fan_out % config.width != 0
    if not heads and not config.tie and (has_embedding or has_other_output):
        hint = ROLES_EXAMPLE if base_model is not None else f"pass base_model, or {ROLES_EXAMPLE}"
        raise UserError(f"cannot identify this model's head: {hint}")


def mark_output_projections(model: nn.Module, roles: dict[str, Role], config: Config) -> None:
    """In each layer, find the matrix that writes to the residual stream."""
    layers: dict[str, dict[str, str]] = {}  # layer → its matrices' short names → their full names
    for name, role in roles.items():
        if role.name in ("hidden", "output") and not isinstance(
            get_parent_module(model, name), nn.RNNBase | nn.RNNCellBase
        ):
            module_name = re.sub(REPARAMETRIZED_SUFFIX, "weight", name).removesuffix(".weight")
            layer_name, _, short_name = module_name.rpartition(".")
            layers.setdefault(layer_name, {})[short_name] = name

    for layer_name, matrices in layers.items():
        candidates = [short_name for short_name, name in matrices.items() if roles[name].fan_out == config.width]
        outputs = [short_name for short_name in candidates if layer_name and re.fullmatch(OUTPUT_NAMES, short_name)]
        if (
            candidates
            and is_in_repeated_layer(f"{layer_name}.{candidates[-1]}.weight")
            and re.fullmatch(OTHER_OUTPUT_NAMES, candidates[-1].lower())
        ):
            outputs = outputs or candidates[-1:]
        for name in (matrices[short_name] for short_name in outputs):
            if not roles[name].is_declared:
                roles[name] = roles[name]._replace(name="output")

        is_resolved = outputs or any(roles[name].is_declared for name in matrices.values())
        is_resolved = is_resolved or all(re.fullmatch(INPUT_PROJECTION_NAMES, short_name) for short_name in matrices)
        if (
            layer_name
            and candidates
            and len(matrices) > 1
            and not is_resolved
            and (config.zero_out or config.depth_power)
        ):
            name = matrices[candidates[-1]]
            raise UserError(
                f"zero_out and depth_power apply to the matrix that writes to the residual stream. If that is {name}, "
                f'name it `out`, or set model.roles = {{"{name}": "output"}}; if there is none, give it the role hidden'
            )


def check_unnormalized_outputs(model: nn.Module, roles: dict[str, Role]) -> None:
    """Run three tokens through a transformers model. Raise if a norm reads an output projection."""
    if not hasattr(model, "get_input_embeddings"):
        return
    outputs: dict[str, Tensor] = {}
    normalized_names: list[str] = []

    def record_call(name: str, module: nn.Module, inputs: tuple, output: Any) -> None:
        if roles[name].name == "output" and isinstance(output, Tensor):
            outputs[name] = output.clone()
        elif roles[name].name == "norm":
            normalized_names.extend(key for key, x in outputs.items() if torch.equal(x, inputs[0]))

    with ExitStack() as stack, suppress(Exception), torch.no_grad():  # it may not take tokens
        for name in roles:
            stack.enter_context(get_parent_module(model, name).register_forward_hook(partial(record_call, name)))
        stack.callback(model.train, model.training)
        model.eval()(torch.arange(3, device=next(model.parameters()).device)[None])
    if normalized_names:
        raise UserError(
            f"a norm follows {normalized_names[0]}, and would undo its zero init and its depth rule: "
            "set zero_out=False and depth_power=0"
        )
