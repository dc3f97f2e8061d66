"""Every setting of a run, in one dataclass. Each field is also a flag: `head_dim` is --head-dim.

Some settings are AUTO until `resolve_config` in training/resolve.py fills them in. After that a
config is only read.
"""

import math
import os
import re
from dataclasses import Field, InitVar, dataclass, field, fields
from functools import partial
from typing import Any, Literal, get_args, get_origin

DIVERGED_LOSS = 20  # a run whose loss ends above this value, or is not finite, has diverged
MAX_TOKENS_PER_STEP = 2**27

AUTO: Any = None  # resolved when the run starts
RECIPE: Any = None  # taken from RECIPES

# A recipe is a set of defaults. An explicit flag overrides it.
# `paper` follows the hybrid study. `fast` is ours: see param.py and docs/results.md.
RECIPES: dict[str, dict[str, Any]] = {
    "paper": dict(
        key_shift=False, attention_gate=False, value_embedding=False, bigram_rows=0,
        scheme="mup", zero_out=False, depth_power=0.0, batch_power=0.0, steps_power=0.0,
        optimizer="adamw", beta1=0.9, beta2=0.95, muon_momentum=0.95, muon_steps=5, even_rows=False,
        decay_rule="coupled", sampled_softmax=False,
        schedule="cosine", warmup_steps=None, cooldown=0.2,
    ),
    "fast": dict(
        key_shift=True, attention_gate=True, value_embedding=True, bigram_rows=None,
        scheme="mup-tuned", zero_out=True, depth_power=1.0, batch_power=0.2, steps_power=0.2,
        optimizer="muon", beta1=0.8, beta2=0.99, muon_momentum=0.8, muon_steps=3, even_rows=True,
        decay_rule="timescale", sampled_softmax=True,
        schedule="wsd", warmup_steps=20, cooldown=0.7,
    ),
}  # fmt: skip

# The embedding study's four switches. Each takes one rule from its SP or its μP, or from --scheme.
SWITCHES = ("embedding_lr", "norm_lr", "head_init", "attention_scale")
Switch = Literal["scheme", "sp", "mup"]


class UserError(ValueError):
    """An invalid flag or input file. Commands print it as one line, without a traceback."""


def setting(default: Any, help: str, low: float | None = None, high: float | None = None, kind: str = "model") -> Any:
    """A field with its help text, its kind and, for a number, its range: low ≤ value < high."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, "kind": kind})


# A setting is of the kind `model` unless it is declared with one of these.
training = partial(setting, kind="training")
ablation = partial(setting, kind="ablation")  # a training setting that one of the papers varies
dataset = partial(setting, kind="data")  # a training setting that selects the tokens
execution = partial(setting, kind="execution")  # it affects the result only through rounding


@dataclass(frozen=True)
class Config:
    recipe: Literal["paper", "fast"] = training("paper", "a set of defaults: the hybrid study's, or our faster one")

    # The model
    arch: str = setting("MHMH", "block letters (T M H N F A G D P E), repeated to the depth; or jamba, nemotron-h")
    width: int = setting(256, "model width d", 1, 2**20)
    depth: int = setting(16, "number of blocks", 1, 1025)
    head_dim: int = setting(64, "head size of attention, Mamba-2, Mamba-3 and DeltaNet", 2, 2**20)
    kv_ratio: int | None = setting(None, "heads per KV head (default: 4 in A blocks, 1 in T and H)", 1, 2**10)
    qk_norm: bool = setting(False, "RMSNorm each head's queries and keys in attention")
    key_shift: bool = setting(RECIPE, "mix each attention key with the previous token's")
    attention_gate: bool = setting(RECIPE, "scale each attention head's output by a function of the token")
    value_embedding: bool = setting(RECIPE, "add a second embedding of the token to every attention layer's values")
    bigram_rows: int | None = setting(RECIPE, "rows of a hashed embedding of token pairs; 0 for no table", 0, 2**31)
    tie: bool = setting(False, "tie the head's weight to the embedding's")
    mamba: Literal[1, 2, 3] = setting(1, "the Mamba version inside M and H")
    expand: str = setting("2", "SSM width over d: a number, a list to repeat (1,4), alternating, tapering or reverse")
    state_size: int = setting(16, "SSM state size N_x, up to 256", 1, 257)
    grow_state: bool = setting(False, "set the state size to 1/16 of the SSM's width")
    experts: int = setting(8, "experts in an E block", 1, 2**12)
    active_experts: int = setting(2, "experts per token in an E block, besides the shared one", 1)
    zoh: bool = setting(False, "true zero-order hold in Mamba-1")

    # The scheme: how inits and learning rates (LRs) change with the size of the run
    scheme: str = training(RECIPE, "how inits and LRs scale with width: see `schemes` in param.py")
    hidden_init: Literal["variance", "std"] = ablation("variance", "whether 1/d is the projections' variance or std")
    embedding_lr: Switch = ablation("scheme", "the embedding's LR, as in sp-scaled or mup-textbook")
    norm_lr: Switch = ablation("scheme", "take the norms' LR from sp-scaled or mup-textbook")
    head_init: Switch = ablation("scheme", "take the head's init from sp-scaled or mup-textbook")
    attention_scale: Switch = ablation("scheme", "take the attention scale from sp-scaled or mup-textbook")
    base_width: int = ablation(128, "under mup-textbook, the norms' LR is η / base_width", 1, 2**20)
    switch_step: int | None = ablation(None, "the step at which the embedding's LR switches between η and η/d", 0)
    freeze_embedding: bool = ablation(False, "do not train the embedding")
    mimetic_init: bool = ablation(False, "initialize attention's key projection as a copy of its query projection")
    zero_out: bool = training(RECIPE, "initialize each layer's output projection to zero")
    depth_power: float = training(RECIPE, "the output projections' LR scales as depth^-depth_power", -2, 2)
    batch_power: float = training(RECIPE, "all LRs scale as (tokens per step)^batch_power", -2, 2)
    steps_power: float = training(RECIPE, "all LRs scale as steps^-steps_power", -2, 2)
    horizon: int | None = training(None, "the step count that the scaling rules use (default: --steps)", 1, 2**40)

    # The optimizer
    optimizer: Literal["adamw", "sgd", "sophia", "muon"] = training(RECIPE, "the optimizer")
    lr: float = training(AUTO, "base learning rate η (default: chosen by scheme and optimizer)", 1e-12, 1e30)
    beta1: float = training(RECIPE, "AdamW's β₁", 0, 1)
    beta2: float = training(RECIPE, "AdamW's β₂", 0, 1)
    eps: float = training(1e-8, "AdamW's ε", 1e-30)
    momentum: float = training(0.9, "SGD's momentum; 0 for none", 0, 1)
    muon_momentum: float = training(RECIPE, "Muon's momentum", 0, 1)
    muon_steps: Literal[3, 5] = training(RECIPE, "number of Newton-Schulz iterations in Muon")
    even_rows: bool = training(RECIPE, "normalize the rows of Muon's update to equal norm")
    muon_recipe: Literal["transfer", "study"] = ablation("transfer", "how Muon's LR is scaled")
    weight_decay: float = training(0.1, "λ, on projections and the head; SGD has none", 0)
    decay_rule: Literal["coupled", "independent", "timescale"] = training(
        RECIPE, "weight decay per step: λ × the tensor's LR, λ × η, or 10 λ / steps"
    )
    clip: float = training(1.0, "maximum global gradient norm; 0 for no clipping", 0)
    schedule: Literal["cosine", "wsd", "constant"] = training(RECIPE, "LR after warmup; wsd is constant, then linear")
    warmup: float | None = training(None, "warmup fraction (default: --warmup-steps, else 0.05; 0.2 in wsd)", 0, 1)
    warmup_steps: int | None = training(RECIPE, "number of warmup steps", 0, 2**40)
    cooldown: float = training(RECIPE, "fraction of the steps over which wsd decays to zero", 0, 1)
    sampled_softmax: bool = training(RECIPE, "train on a sample of a large vocabulary's logits; val_loss stays exact")

    # The data
    steps: int = dataset(2000, "optimizer steps", 1, 2**40)
    tokens_per_parameter: float | None = dataset(None, "set --steps from the parameter count instead", 1e-12, 1e9)
    batch_size: int = dataset(64, "sequences per step, over all processes", 1, 2**20)
    seq_len: int = dataset(128, "tokens per sequence", 1, 2**24)
    seed: int = training(42, "random seed for the initialization and the batches", 0, 2**63)
    data: str = dataset(
        "builtin",
        "a file, directory or glob; hf:OWNER/NAME; builtin, recall, wikitext2, wikitext103 or fineweb-edu; "
        "or a mixture of those, as in 'web/=0.7,code/=0.3'",
    )
    val_data: str | None = dataset(None, "separate validation text (default: 5% of --data)")
    tokenizer: str = dataset(
        AUTO,
        "bytes, gpt2-4k, gpt2, cl100k_base, gpt-neox, a tokenizer.json or a hub name "
        "(default: the study's for its data sets, else bytes)",
    )
    text_field: str = dataset("text", "the field or column that holds the text in tabular data")
    max_tokens: int | None = dataset(None, "maximum tokens per source (default: as many as the run needs)", 1)
    val_tokens: int = dataset(65536, "number of validation tokens", 1, 2**40)
    dtype: Literal["auto", "float32", "bfloat16"] = training("auto", "precision of matmuls; weights stay float32")

    # Execution. These are not part of a run's identity
    device: Literal["auto", "cpu", "cuda", "mps"] = execution(
        "auto", "auto is an NVIDIA GPU if there is one, else the CPU"
    )
    micro_batch: int = execution(AUTO, "sequences per forward pass (default: what fits in memory)", 1, 2**20)
    fsdp: bool = execution(AUTO, "shard the model over the processes (default: if it does not fit otherwise)")
    shard_count: int = execution(
        AUTO, "processes per copy of a sharded model (default: a node's, if it fits)", 1, 2**20
    )
    recompute: bool = execution(False, "activation checkpointing: less memory, 1/3 more compute")
    compile: bool = execution(AUTO, "torch.compile each block (default: in a long enough run)")
    cuda_graph: bool = execution(False, "on one GPU, record the step as a CUDA graph and replay it")
    threads: int = execution(AUTO, "CPU threads (default: one per physical core; 1 for a tiny step)", 1, 1025)
    eval_every: int = execution(500, "steps between validations", 1)
    forecast: str | None = execution(None, "from tune.py: the expected val_loss after each equal part of the run")
    save_every: float = execution(300.0, "seconds between checkpoints", 0)
    track: Literal["tensorboard", "wandb"] | None = execution(None, "also send the log there")
    out: str | None = execution(None, "the run's directory (default: one under runs/, named from the settings)")
    allow_code_change: bool = execution(False, "reuse stored runs although the code has changed")

    # Not a setting: `dataclasses.replace` passes the original's recipe here.
    copied_recipe: InitVar[str | None] = None

    def __post_init__(self, copied_recipe: str | None) -> None:
        """Fill in the recipe's defaults, and validate every setting."""
        if copied_recipe not in (None, self.recipe):
            raise UserError(f"replace() would keep the values of {copied_recipe}: use Config(recipe={self.recipe!r})")
        for config_field in fields(self):
            value = getattr(self, config_field.name)
            if value is RECIPE:
                value = RECIPES[self.recipe].get(config_field.name)
            value = validate_setting(config_field, value)
            object.__setattr__(self, config_field.name, value)  # the dataclass is frozen

        if not re.fullmatch(r"[1-9]\d{0,3}(,[1-9]\d{0,3})*|alternating|tapering|reverse", self.expand):
            raise UserError(f"--expand {self.expand}: expected numbers (2 or 1,4), alternating, tapering or reverse")
        if self.freeze_embedding and self.switch_step is not None:
            raise UserError("--switch-step has no meaning with --freeze-embedding: a frozen embedding has no LR")
        if self.tokens_per_step > MAX_TOKENS_PER_STEP:
            raise UserError(
                f"--batch-size {self.batch_size} × --seq-len {self.seq_len} exceeds the limit of "
                f"{MAX_TOKENS_PER_STEP:,} tokens per step"
            )

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len


Config.copied_recipe = property(lambda config: config.recipe)  # type: ignore[attr-defined]


def list_settings(*kinds: str) -> list[str]:
    return [x.name for x in fields(Config) if x.metadata.get("kind", "model") in kinds]


SETTINGS = list_settings("model", "training", "ablation", "data")  # these determine a run's result
EXECUTION_SETTINGS = list_settings("execution")
LAYER_SETTINGS = [name for name in list_settings("model") if name not in ("width", "depth")]


def get_settings(config: Config) -> dict:
    return {name: getattr(config, name) for name in SETTINGS}


def get_non_default_settings(settings: dict) -> dict:
    """The settings that differ from their recipe's defaults."""
    defaults = get_settings(Config(recipe=settings["recipe"])) | {"recipe": "paper"}
    return {name: value for name, value in settings.items() if value != defaults[name]}


def config_from_record(record: dict) -> Config:
    """A setting that is newer than the record takes its default."""
    return Config(**{x.name: record[x.name] for x in fields(Config) if x.name in record})


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_annotation(annotation: Any) -> tuple[type, tuple]:
    """`Literal[1, 2] | None` gives (int, (1, 2)); `float` gives (float, ())."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return type(arguments[0]), arguments
    return parse_annotation(arguments[0]) if arguments else (annotation, ())


def validate_setting(config_field: Field, value: Any) -> Any:
    """Convert `value` to its field's type, or raise a UserError that names the flag."""
    if value is None and config_field.default is None:
        return None
    value_type, choices = parse_annotation(config_field.type)

    # Coerce equivalent values: a NumPy scalar, 1 for 1.0, 2 for "2", a Path for a string.
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, os.PathLike) or (type(value) is int and value_type in (str, float)):
        value = value_type(value)
    if value_type is int and type(value) is float and value.is_integer():  # TOML's 5e8 is a float
        value = int(value)

    if choices and value not in choices:
        raise UserError(f"{format_flag(config_field.name)} {value}: choose from {', '.join(map(str, choices))}")
    if type(value) is not value_type or value == "":
        raise UserError(f"{format_flag(config_field.name)} {value!r}: expected a non-empty {value_type.__name__}")
    low = config_field.metadata.get("low")
    high = config_field.metadata.get("high") or math.inf
    if low is not None and not low <= value < high:  # type: ignore[operator]
        limit = "" if high == math.inf else f" and below {high:,}"
        raise UserError(f"{format_flag(config_field.name)} {value}: must be a number of at least {low}{limit}")
    return value
