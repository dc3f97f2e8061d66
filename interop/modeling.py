"""The wrapper: our model as a transformers causal LM, for models that no stock class computes.

An export carries this file and all that it imports, so they may need only torch and transformers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from config import config_from_record
from interop.backbone import Backbone
from ops.rng import fork_rngs, seed_rngs


class NanohybridConfig(PreTrainedConfig):
    model_type = "nanohybrid"
    keys_to_ignore_at_inference = ["cache"]

    def __init__(
        self,
        settings: dict | None = None,  # the fields of our Config
        supports_cache: bool = True,
        has_linear_head: bool = True,  # false after an edit to `Model.compute_logits`
        vocab_size: int = 256,
        **kwargs: Any,
    ):
        super().__init__(**kwargs)
        self.settings = settings or {}
        self.has_linear_head = has_linear_head
        self.supports_cache = supports_cache
        self.vocab_size = vocab_size
        self.hidden_size = self.settings.get("width")
        self.num_hidden_layers = self.settings.get("depth")


class NanohybridForCausalLM(PreTrainedModel, GenerationMixin):
    config: NanohybridConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _tied_weights_keys = {"model.head.weight": "model.embedding.weight"}
    _no_split_modules = ["Block"]

    def __init__(self, config: NanohybridConfig):
        super().__init__(config)
        model_config = config_from_record(config.settings)
        # Seeded as in training, and not on `meta`, for the tensors outside the state_dict.
        with fork_rngs("cpu"), torch.device("cpu"):
            seed_rngs(model_config.seed, "cpu")
            self.model = Backbone(model_config, config.vocab_size, config.has_linear_head)
        self.post_init()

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
        kwargs |= dict(cache=cache, inputs_embeds=inputs_embeds, use_cache=use_cache, calls_compute_logits=True)
        outputs = self.model(input_ids, attention_mask, **kwargs)
        positions = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.model.compute_logits(outputs.last_hidden_state[:, positions])
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[2], **kwargs)
        return CausalLMOutputWithPast(loss, logits, outputs.cache, outputs.hidden_states)
