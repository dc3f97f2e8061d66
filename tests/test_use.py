"""Using a trained run: sampling, perplexity and the zero-shot adapter."""

import itertools
import json
import math
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import make_resolved_config, make_tiny_config, run_script, train_small_tokenizer

import evaluate
import sample
from config import UserError
from data.tokens import get_tokenizer
from model import BLOCKS
from sample import generate, load_model, sample_token
from train import train
from training.resolve import start_training

TEXT = "the café is open. " * 300


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    (directory / "text.txt").write_text(TEXT, encoding="utf-8")
    train(make_tiny_config(data=directory / "text.txt", steps=80, out=directory), quiet=True)
    return directory


def test_sampling_continues_beyond_seq_len(run_directory):
    flags = "--prompt", "the caf", "--prompt", "the café", "--temperature", 0, "--tokens", 183
    first, second = run_script("sample.py", run_directory, *flags).split("\n" + "-" * 40 + "\n")
    assert first == TEXT[:180] and second.startswith(TEXT[:181])


def test_sampling_respects_temperature_top_k_and_seed(run_directory):
    def sample_tokens(**options):
        return list(itertools.islice(generate(load_model(run_directory, device="cpu"), [list(b"the ")], **options), 30))

    assert (
        sample_tokens(temperature=9, seed=1)
        == sample_tokens(temperature=9, seed=1)
        != sample_tokens(temperature=9, seed=2)
    )
    assert sample_tokens(temperature=9, top_k=1) == sample_tokens(temperature=0)


def test_top_p_keeps_the_fewest_tokens_with_that_probability():
    generator = torch.Generator().manual_seed(0)
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    for top_p, expected in (0.4, {1}), (0.7, {1, 3}), (0.8, {1, 2, 3}), (1, {0, 1, 2, 3}):
        assert {sample_token(logits, 1, None, top_p, generator) for _ in range(200)} == expected


def test_each_prompt_of_a_batch_gets_the_tokens_that_it_gets_alone():
    config = make_resolved_config(recipe="fast", arch="".join(BLOCKS), depth=len(BLOCKS), head_dim=8, zero_out=False)
    model = start_training(config)[0].eval()
    prompts = [list(range(length, 2 * length)) for length in (5, 1, 40, 2)]
    batch = zip(*itertools.islice(generate(model, prompts, top_p=0.9), 12), strict=True)
    for prompt, tokens in zip(prompts, batch, strict=True):
        assert tokens == tuple(x for (x,) in itertools.islice(generate(model, [prompt], top_p=0.9), 12))


def test_directory_without_checkpoint_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="not a run"):
        load_model(tmp_path)


@pytest.mark.parametrize("length", [2, 33, 100, 4200])
def test_perplexity_scores_each_token_once(run_directory, tmp_path, length):
    model = load_model(run_directory, device="cpu")
    tokens = torch.tensor(list(b"an open cafe is the " * 210)[:length])
    (tmp_path / "a.txt").write_bytes(bytes(tokens.tolist()))
    windows = zip(tokens[:-1].split(32), tokens[1:].split(32), strict=True)
    total_loss = sum(F.cross_entropy(model.logits(x[None])[0], y, reduction="sum").item() for x, y in windows)
    expected = (total_loss / (length - 1), length - 1, length - 1)
    assert evaluate.compute_text_loss(model, str(tmp_path / "a.txt")) == pytest.approx(expected, rel=1e-4)


def write_task(path, items, **overrides):
    """Write a multiple-choice task named after `path`. Each item is (context, choices, gold index)."""
    rows = [dict(zip(["context", "choices", "gold"], item, strict=False)) for item in items]
    path.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": path.stem,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path.with_suffix(".jsonl"))}, "cache_dir": str(path.parent)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    path.write_text(json.dumps(task | overrides))


def evaluate_tasks(run_directory, include_path, *task_names):
    arguments = [str(run_directory), "--include-path", str(include_path), "--tasks", *task_names]
    evaluate.main(evaluate.parser.parse_flags(arguments))


@pytest.mark.slow
def test_adapter_matches_harness_on_gpt2(tmp_path):
    import transformers
    from lm_eval.models.huggingface import HFLM

    from interop import harness

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        gpt2 = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    except OSError:
        pytest.skip("GPT-2 cannot be downloaded")
    items = [("The capital of France is", ["Paris", "a large naïve cheese"], 0), ("Q: 2 + 2?\nA:", ["5", "4"], 1)]
    write_task(tmp_path / "mine.yaml", [*items, ("To boil an egg, ", ["heat water", "freeze it"], 0)])
    adapter = harness.Adapter(
        lambda tokens: gpt2.transformer(tokens)[0], gpt2.lm_head, tokenizer.encode, tokenizer.eos_token_id, "cpu"
    )

    def get_responses(model):
        samples = harness.run_tasks(model, ["mine"], tmp_path, None)["samples"]["mine"]
        return [float(value) for item in samples for response in item["filtered_resps"] for value in response]

    actual = get_responses(adapter)  # a log-probability and an is_greedy flag per choice
    assert len(actual) == 12 and actual == pytest.approx(get_responses(HFLM(gpt2, tokenizer=tokenizer)), abs=2e-3)


def test_answer_merging_with_context_is_encoded_separately():
    from interop import harness

    def encode(text):
        return [
            ["I love", " them", " the", "m"].index(token_text) for token_text in re.findall("I love| them| the|m", text)
        ]

    uniform = harness.Adapter(lambda tokens: torch.zeros(*tokens.shape, 4), lambda logits: logits, encode, 0, "cpu")
    assert uniform.loglikelihood([SimpleNamespace(args=("I love the", "m"))]) == [(pytest.approx(-math.log(4)), False)]


def test_each_task_is_scored_once_with_contexts_beyond_seq_len(run_directory, tmp_path, capsys):
    """The model has memorized TEXT, so it always chooses "open."."""
    question = TEXT[:54] + "the café is", ["shut.", "open."]
    write_task(tmp_path / "piqa.yaml", [(*question, 1)] * 3 + [(*question, 0)])
    write_task(tmp_path / "mine.yml", [(*question, "0")], doc_to_target="{{gold}}")
    (tmp_path / "both.yaml").write_text(json.dumps({"group": "both", "task": ["mine", "piqa"]}))
    evaluate_tasks(run_directory, tmp_path, "both", "piqa")
    header, row = (line.split()[2:] for line in capsys.readouterr().out.splitlines()[-2:])
    assert dict(zip(header, row, strict=True)) == {"PIQA": "75.0", "mine": "0.0", "Avg": "37.5"}


VALID_ITEM = ("a", ["b", "c"], 0)


@pytest.mark.parametrize(
    "items, overrides, message",
    [
        ([("a", ["b", "c"], "1")], {}, "item 1: the target '1' is neither.*converts digits"),
        ([VALID_ITEM], {"doc_to_target": "glod"}, "item 1: the target 'glod'"),
        ([VALID_ITEM], {"doc_to_text": "contxt"}, "doc_to_text 'contxt' is not a field"),
        ([VALID_ITEM], {"doc_to_target": "glod", "doc_to_choice": None, "output_type": "loglikelihood"}, "'glod' is"),
        ([VALID_ITEM], {"doc_to_target": "{{glod}}"}, "item 1.*'glod' is undefined"),
        ([VALID_ITEM, ("a", ["b", "c"], 2)], {}, "item 2: the target 2"),
        ([VALID_ITEM, ("a", ["b", "c"], -1)], {}, "item 2: the target -1"),
        ([VALID_ITEM, ("a", ["b", "c"])], {}, "item 2: the target None"),
        ([VALID_ITEM, ("a", ["b", ""], 0)], {}, "item 2: the choices"),
        ([VALID_ITEM, ("a", [], 0)], {}, "item 2: the target 0"),
        ([VALID_ITEM, (None, ["b", "c"], 0)], {}, "item 2: the context"),
        ([("a", "b, c", 0)], {}, "item 1: the choices"),
        ([("a", ["b", "c"], 2)], {}, "item 1"),
        ([], {}, "cannot load its data"),
    ],
)
def test_invalid_task_raises_user_error(tmp_path, items, overrides, message):
    from interop import harness

    write_task(tmp_path / "mine.yaml", items, **overrides)
    with pytest.raises(UserError, match=f"task mine.*{message}"):
        harness.run_tasks(None, ["mine"], tmp_path, None)


def test_empty_prompt_starts_new_document(tmp_path, capsys):
    rows = [json.dumps({"text": f"Dear {i},\nso long\nso long"}) for i in range(300)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    train(make_tiny_config(recipe="fast", data=tmp_path / "a.jsonl", steps=80, out=tmp_path / "run"), quiet=True)
    sample.main(sample.parser.parse_flags([str(tmp_path / "run"), "--temperature", "0", "--tokens", "4"]))
    assert capsys.readouterr().out == "Dear\n"


def test_decode_stream_preserves_spaces_and_multibyte_characters(tmp_path):
    train_small_tokenizer(tmp_path / "tokenizer.json", "sentencepiece")
    tokenizer = get_tokenizer(str(tmp_path / "tokenizer.json"))
    prompt, full_tokens = (tokenizer.encode(text).tolist() for text in ("3", "3 squared is 你好 9"))
    assert "".join(sample.decode_stream(full_tokens[len(prompt) :], tokenizer, prompt)) == " squared is 你好 9"
