"""The wrapper: our model as a transformers causal LM, for models that no stock class computes.

Importing this module registers it with AutoModelForCausalLM. The loader in an exported directory
imports it.
"""

import os
import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from config import config_from_record
from interop.backbone import Backbone
from ops.rng import fork_rngs, seed_rngs
from support.formats import upgrade_settings
from training.model_checks import compute_reference_logits, require_reference_logits

LOADER_MODULE = "modeling_nanohybrid"
# Without the try block, transformers would wrongly suggest `pip install nanohybrid`.
LOADER_SOURCE = """try:
    from nanohybrid.interop.wrapper import NanohybridConfig, NanohybridForCausalLM  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "nanohybrid":
        raise
    raise ImportError(
        "this model requires nanohybrid: run `pip install .` in the source checkout that trained it"
    ) from None
"""


class NanohybridConfig(PreTrainedConfig):
    model_type = "nanohybrid"
    keys_to_ignore_at_inference = ["cache"]

    def __init__(
        self,
        settings: dict | None = None,  # the fields of our Config
        reference: dict | None = None,  # from `compute_reference`
        supports_cache: bool = True,
        vocab_size: int = 256,
        **kwargs: Any,
    ):
        super().__init__(**kwargs)
        self.settings = settings or {}
        self.reference = reference
        self.supports_cache = supports_cache
        self.vocab_size = vocab_size
        self.hidden_size = self.settings.get("width")
        self.num_hidden_layers = self.settings.get("depth")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Disabled: save_pretrained would copy this file, instead of the loader that imports it."""

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        self.auto_map = {
            "AutoConfig": f"{LOADER_MODULE}.NanohybridConfig",
            "AutoModelForCausalLM": f"{LOADER_MODULE}.NanohybridForCausalLM",
        }
        super().save_pretrained(save_directory, *args, **kwargs)
        Path(save_directory, f"{LOADER_MODULE}.py").write_text(LOADER_SOURCE, encoding="utf-8")


class NanohybridForCausalLM(PreTrainedModel, GenerationMixin):
    config: NanohybridConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _tied_weights_keys = {"model.head.weight": "model.embedding.weight"}
    _no_split_modules = ["Block"]

    def __init__(self, config: NanohybridConfig):
        super().__init__(config)
        self.model = build_backbone(config)
        self.post_init()

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Disabled, as in NanohybridConfig."""

    @classmethod
    def from_pretrained(cls, path: Any, *args: Any, allow_code_change: bool = False, **kwargs: Any) -> Any:  # type: ignore[override]
        result: Any = super().from_pretrained(path, *args, **kwargs)
        if not allow_code_change:
            check_reference(result[0] if kwargs.get("output_loading_info") else result, path)
        return result

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """The weights may have changed since loading, so the reference is computed again."""
        self.config.reference = compute_reference(self.config, kwargs.get("state_dict") or self.state_dict())
        super().save_pretrained(*args, **kwargs)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def set_input_embeddings(self, value: Any) -> None:
        """`resize_token_embeddings` calls this. New tokens get a value embedding of zero."""
        self.model.embedding = value
        if (table := self.model.value_embedding) is not None and len(table.weight) != len(value.weight):
            weight = F.pad(table.weight.detach(), (0, 0, 0, len(value.weight) - len(table.weight)))
            self.model.value_embedding = nn.Embedding.from_pretrained(weight, freeze=not table.weight.requires_grad)

    def get_output_embeddings(self) -> nn.Module:
        return self.model.head

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self.model.head = new_embeddings

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        if (use_cache or cache is not None) and not self.config.supports_cache:
            raise ValueError("a layer of this model does not implement context.cache: pass use_cache=False")
        if kwargs.get("output_hidden_states") is None:
            kwargs["output_hidden_states"] = self.config.output_hidden_states
        outputs = self.model(
            input_ids, attention_mask, cache=cache, inputs_embeds=inputs_embeds, use_cache=use_cache, **kwargs
        )
        positions = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.model.compute_logits(outputs.last_hidden_state[:, positions])
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[2], **kwargs)
        return CausalLMOutputWithPast(loss, logits, outputs.cache, outputs.hidden_states)


def build_backbone(config: NanohybridConfig) -> Backbone:
    """Seeded as in training, and not on `meta`, for the tensors outside the state_dict."""
    model_config = config_from_record(upgrade_settings(config.settings))
    with fork_rngs("cpu"), torch.device("cpu"):
        seed_rngs(model_config.seed, "cpu")
        return Backbone(model_config, config.vocab_size)


def compute_reference(config: NanohybridConfig, state_dict: dict[str, Tensor]) -> dict | None:
    """One training-length sequence, in hexadecimal, and 32 logits of its last 2 positions.

    They are computed on the CPU in float32, from weights rounded to bfloat16, so a cast to bfloat16
    preserves them. Returns None for weights that are quantized, offloaded, or have adapters.
    """
    model = build_backbone(config).eval()
    weights = {name.removeprefix("model."): x for name, x in state_dict.items()}
    if config.tie_word_embeddings and "embedding.weight" in weights:
        weights["head.weight"] = weights["embedding.weight"]
    shapes = {name: x.shape for name, x in weights.items() if not x.is_meta}
    if shapes != {name: x.shape for name, x in model.state_dict().items()}:
        return None
    rounded = {name: (x.bfloat16().float() if x.is_floating_point() else x).cpu() for name, x in weights.items()}
    model.load_state_dict(rounded, assign=True)

    if config.reference:
        tokens = bytes.fromhex(config.reference["tokens"])
    else:
        tokens = random.Random(0).randbytes(model.config.seq_len)
    with torch.device("cpu"):
        logits = compute_reference_logits(model, torch.tensor([list(tokens)]) % config.vocab_size, 2)
    return {"tokens": tokens.hex(), "logits": logits.flatten().tolist()}


def check_reference(model: NanohybridForCausalLM, path: Any) -> None:
    """Raise if the installed code gives the loaded weights other logits than they had."""
    if model.config.reference is None:
        return
    reference = compute_reference(model.config, model.state_dict())
    if reference is None:
        return
    expected = torch.tensor(model.config.reference["logits"], dtype=torch.float32)
    actual = torch.tensor(reference["logits"], dtype=torch.float32)
    tolerance = 3e-2 if model.dtype == torch.float16 else 1e-3  # float16 rounds them again
    advice = (
        f"This is nanohybrid from {Path(__file__).parents[1]}. Run `pip install .` in the source "
        "checkout that trained them, or pass allow_code_change=True"
    )
    require_reference_logits(actual, expected, path, advice, tolerance)


AutoConfig.register("nanohybrid", NanohybridConfig, exist_ok=True)
AutoModelForCausalLM.register(NanohybridConfig, NanohybridForCausalLM, exist_ok=True)
