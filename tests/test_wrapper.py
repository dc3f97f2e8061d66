"""The wrapper supports the transformers model interface, peft and TRL."""

import copy
import json

import pytest
import torch
from conftest import load_export, make_resolved_config, make_squares_text, relative_error
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, DynamicCache
from trl import SFTConfig, SFTTrainer

from interop.writer import write_wrapper_model
from model import BLOCKS
from training.resolve import start_training

VARIANTS = {
    "every-block": {"arch": "".join(BLOCKS), "depth": len(BLOCKS)},
    "tied-mamba3-fast": dict(arch="MH", mamba=3, tie=True, key_shift=True, value_embedding=True, bigram_rows=99),
}
TOKENS = torch.randint(1, 256, (2, 40), generator=torch.Generator().manual_seed(0))  # the training length is 32


@pytest.fixture(scope="module", params=VARIANTS)
def original(request):
    model, _ = start_training(make_resolved_config(scheme="sp", head_dim=8, **VARIANTS[request.param]))
    if model.bigram_embedding is not None:  # it starts at zero
        torch.nn.init.normal_(model.bigram_embedding.weight, std=0.2)
    return model.eval()


@pytest.fixture(scope="module")
def directory(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("export")
    with torch.no_grad():
        write_wrapper_model(original, path)
    return path


@pytest.fixture
def model(directory):
    torch.manual_seed(0)
    return load_export(directory)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert relative_error(actual, expected.double()) < 1e-4


def assert_save_preserves_logits(model, path):
    model.eval().save_pretrained(path)
    assert (path / "layers.py").exists() and (path / "ops_cpu_simd.py").exists()
    assert_close(load_export(path)(TOKENS).logits, model(TOKENS).logits)


def generate_logits(model, tokens, **options):
    options = dict(max_new_tokens=4, eos_token_id=None, output_logits=True, return_dict_in_generate=True) | options
    output = model.generate(tokens, **options)
    return output.sequences, torch.stack(output.logits, 1)


def test_generate_reads_one_token_per_step(model, original):
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    sequences, logits = generate_logits(model, TOKENS)
    assert lengths == [40, 1, 1, 1]
    assert_close(logits, original.logits(sequences)[:, 39:-1])


@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
def test_passed_cache_and_its_copy_continue_the_prefix(model, original, keyword):
    cache = DynamicCache()
    with torch.no_grad():
        model(TOKENS[:, :30], **{keyword: cache})
    for passed_cache in copy.deepcopy(cache), cache:
        assert passed_cache.get_seq_length() == 30
        sequences, logits = generate_logits(model, TOKENS, attention_mask=TOKENS > 0, **{keyword: passed_cache})
        assert_close(logits, original.logits(sequences)[:, 39:-1])


def test_beam_search_with_left_padding_matches_uncached_search(model):
    tokens = torch.tensor([[0, 0, 100, 101, 102], [105, 109, 112, 111, 114]])
    options = dict(attention_mask=tokens > 0, num_beams=3, num_return_sequences=3, max_new_tokens=6)
    assert torch.equal(model.generate(tokens, **options), model.generate(tokens, use_cache=False, **options))


def test_padding_at_any_position_is_ignored(model, original):
    tokens = torch.tensor([[1, 2, 3, 0, 0, 4], [5, 6, 7, 8, 9, 0], [0, 0, 0, 0, 1, 2]])
    mask = tokens > 0
    expected = torch.cat([original.logits(row[row > 0][None])[0] for row in tokens])
    assert_close(model(tokens, mask).logits[mask], expected)

    first = model(tokens[:, :3], mask[:, :3], use_cache=True)
    second = model(tokens[:, 3:], mask, cache=first.cache)
    assert_close(torch.cat([first.logits, second.logits], 1)[mask], expected)


def test_packed_sequences_are_independent(model, original):
    position_ids = torch.cat([torch.arange(15), torch.arange(25)])[None]
    expected = torch.cat([original.logits(TOKENS[:, :15]), original.logits(TOKENS[:, 15:])], 1)
    assert_close(model(TOKENS, position_ids=position_ids).logits, expected)


def test_unsupported_cache_operations_raise(model):
    cache = model(TOKENS, use_cache=True).cache
    with pytest.raises(ValueError, match="batch size 1, but the cache has 2"):
        model(TOKENS[:1], cache=cache)
    with pytest.raises(ValueError, match="cannot be cropped"):
        cache.crop(-1)


def test_loss_hidden_states_and_inputs_embeds_match_original(model, original):
    assert_close(model(TOKENS, labels=TOKENS).loss, original(TOKENS[:, :-1], TOKENS[:, 1:]))
    embeddings = original.embedding(TOKENS)
    output = model(TOKENS, inputs_embeds=embeddings, output_hidden_states=True)
    assert_close(output.logits, original.logits(TOKENS))
    assert len(output.hidden_states) == original.config.depth + 1
    assert_close(output.hidden_states[-1], original.compute_hidden(TOKENS))
    assert_close(model.model(TOKENS, inputs_embeds=2 * embeddings)[0], original.run_blocks(2 * embeddings, TOKENS))
    if original.bigram_embedding is None:
        assert_close(output.hidden_states[0], embeddings)
        assert_close(generate_logits(model, None, inputs_embeds=embeddings)[1], generate_logits(model, TOKENS)[1])
    else:
        with pytest.raises(ValueError, match="pass input_ids"):
            model(inputs_embeds=embeddings)


@pytest.mark.parametrize("mean_resizing", [True, False])
def test_resize_token_embeddings_keeps_logits_and_tying(model, original, tmp_path, mean_resizing):
    model.resize_token_embeddings(260, mean_resizing=mean_resizing)
    assert_close(model(TOKENS).logits[..., :256], original.logits(TOKENS))
    assert (model.model.head.weight is model.model.embedding.weight) == original.config.tie
    tokens = torch.tensor([[259, 257, 3]])
    assert model(tokens, labels=tokens).loss.isfinite()
    assert_save_preserves_logits(model, tmp_path)


def test_gradient_checkpointing_recomputes_blocks_and_keeps_gradients(model):
    parameters = list(model.train().parameters())
    expected = torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, parameters)
    calls = []
    model.model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(None))
    model.activation_checkpointing_enable()
    actual = torch.autograd.grad(model(TOKENS, labels=TOKENS, use_cache=True).loss, parameters)
    assert len(calls) == 2
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_generates_trains_and_reloads(directory, original, tmp_path, dtype):
    model = load_export(directory, dtype=dtype)
    sequences, logits = generate_logits(model, TOKENS)
    assert relative_error(logits, original.logits(sequences)[:, 39:-1].double()) < 0.1
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(x.grad.dtype == dtype and x.grad.isfinite().all() for x in model.parameters())
    assert_save_preserves_logits(model, tmp_path)
    load_export(tmp_path, dtype=torch.float32)


def test_bfloat16_keeps_positions_in_float32(model):
    contexts = []
    model.model.blocks[0].register_forward_pre_hook(lambda _, args: contexts.append(args[1]))
    with torch.no_grad():
        model.to(torch.bfloat16)(torch.ones(1, 1100, dtype=torch.long))
    assert_close(contexts[0].cos[:, 0, 0, 0], torch.arange(1100.0).cos())  # the first frequency is 1


def test_outer_autocast_sets_precision(model):
    with torch.autocast("cpu", torch.bfloat16):
        assert model(TOKENS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("targets", ["all-linear", ["q", "v", "in_x"]], ids=str)
def test_lora_adapters_train_reload_and_merge(model, directory, original, tmp_path, targets):
    lora = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, r=2))
    lora(TOKENS, labels=TOKENS).loss.backward()
    assert all(x.grad.any() for name, x in lora.named_parameters() if "lora_B" in name)
    torch.optim.Adam(lora.parameters(), 0.01).step()
    expected = lora(TOKENS).logits
    assert relative_error(expected, original.logits(TOKENS).double()) > 0.01
    assert_close(generate_logits(lora, TOKENS)[1][:, 0], expected[:, -1])

    lora.save_pretrained(tmp_path / "adapter")
    merged = PeftModel.from_pretrained(load_export(directory), tmp_path / "adapter").merge_and_unload()
    assert_close(merged(TOKENS).logits, expected)
    assert_save_preserves_logits(merged, tmp_path / "merged")


@pytest.mark.parametrize("use_lora_and_packing", [False, True])
def test_sft_trainer_reduces_loss(model, directory, tmp_path, use_lora_and_packing):
    texts = make_squares_text(6).splitlines()
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    tokens = torch.tensor([[*texts[0].encode(), 0]])
    initial_loss = model(tokens, labels=tokens).loss.item()
    options = dict(max_steps=3, learning_rate=3e-3, max_length=64, use_cpu=True, report_to="none")
    trainer = SFTTrainer(
        model,
        SFTConfig(tmp_path, packing=use_lora_and_packing, **options),
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        peft_config=LoraConfig(target_modules="all-linear") if use_lora_and_packing else None,
    )
    assert trainer.train_dataset[0]["input_ids"][-1] == tokenizer.eos_token_id
    trainer.train()
    tuned = load_export(tmp_path / "checkpoint-3")
    assert tuned(tokens, labels=tokens).loss.item() < initial_loss - 0.1


@pytest.mark.parametrize("extra", [{"computes": {"layers": [0.5]}}, {"reference": {"tokens": "00", "logits": [0.5]}}])
def test_export_without_source_loads_and_gains_one_when_saved(model, original, tmp_path, extra):
    earlier = tmp_path / "earlier"
    model.save_pretrained(earlier)
    for path in earlier.glob("*.py"):
        path.unlink()
    loader = "from nanohybrid.interop.wrapper import NanohybridConfig, NanohybridForCausalLM"
    (earlier / "modeling_nanohybrid.py").write_text(loader)
    config = json.loads((earlier / "config.json").read_text())
    for key in "has_linear_head", "supports_cache", "hidden_size", "num_hidden_layers":
        del config[key]
    del config["settings"]["sampled_softmax"]
    (earlier / "config.json").write_text(json.dumps(config | extra))
    loaded = load_export(earlier)
    sequences, logits = generate_logits(loaded, TOKENS)
    assert_close(logits, original.logits(sequences)[:, 39:-1])
    assert_save_preserves_logits(loaded, tmp_path / "saved")


def test_generation_is_unchanged_when_blocks_are_offloaded(model, directory, tmp_path):
    device_map = {name: "cpu" for name, _ in model.model.named_children() if name != "blocks"}
    device_map |= {f"blocks.{index}": "disk" if index % 2 else "cpu" for index in range(len(model.model.blocks))}
    device_map = {f"model.{name}": device for name, device in device_map.items()}
    offloaded = load_export(directory, device_map=device_map, offload_folder=tmp_path)
    options = dict(max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True)
    actual, expected = (torch.stack(x.generate(TOKENS[:, :5], **options).logits) for x in (offloaded, model))
    assert_close(actual, expected)
