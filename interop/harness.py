"""The adapter between a model and lm-evaluation-harness, which defines the tasks.

The harness's own transformers adapter is not used: if an answer merges into the last token of its
context, that adapter assigns it no tokens, and therefore a perfect score.
"""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lm_eval
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from config import UserError

TOKENS_PER_BATCH = 4096


class Adapter(TemplateLM):
    """The logits are `compute_logits(compute_hidden(tokens))`, at the scored positions only."""

    def __init__(
        self,
        compute_hidden: Callable[[Tensor], Tensor],
        compute_logits: Callable[[Tensor], Tensor],
        encode: Callable[[str], list[int]],
        end_of_text: int,
        device: str,
    ):
        super().__init__()
        self.compute_hidden = compute_hidden
        self.compute_logits = compute_logits
        self.encode = encode
        self.end_of_text = end_of_text
        self.model_device = device

    @property
    def eot_token_id(self) -> int:
        return self.end_of_text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.encode(string)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Encode the two separately if a token would span both, as "them" does "the" and "m"."""
        stripped_context = context.rstrip()  # trailing whitespace is part of the next token
        answer = context[len(stripped_context) :] + continuation
        context_tokens = self.encode(stripped_context)
        joint_tokens = self.encode(stripped_context + answer)
        if joint_tokens[: len(context_tokens)] == context_tokens:
            return context_tokens, joint_tokens[len(context_tokens) :]
        # SentencePiece prepends a space, so encode the answer after a newline if possible.
        prefix_tokens = self.encode("\n")
        prefixed_tokens = self.encode("\n" + answer)
        if prefix_tokens and prefixed_tokens[: len(prefix_tokens)] == prefix_tokens:
            return context_tokens, prefixed_tokens[len(prefix_tokens) :]
        return context_tokens, self.encode(answer)

    @torch.no_grad()
    def _loglikelihood_tokens(self, requests: list, disable_tqdm: bool = False, **_: Any) -> list[tuple[float, bool]]:
        """For each (_, context, continuation): its log-probability, and if it is the argmax."""
        sequences = [
            torch.tensor((context or [self.end_of_text]) + continuation) for _, context, continuation in requests
        ]
        pending = sorted(range(len(requests)), key=lambda i: len(sequences[i]))
        results = {}
        with tqdm(total=len(requests), disable=disable_tqdm, leave=False) as progress:
            while pending:  # longest first; right padding does not affect a causal model
                batch_size = max(1, TOKENS_PER_BATCH // len(sequences[pending[-1]]))
                indices = [pending.pop() for _ in range(min(len(pending), batch_size))]
                inputs = pad_sequence([sequences[i] for i in indices], batch_first=True).to(self.model_device)
                for hidden, i in zip(self.compute_hidden(inputs), indices, strict=True):
                    targets = torch.tensor(requests[i][2], dtype=torch.long, device=self.model_device)
                    end = len(sequences[i]) - 1
                    log_probs = self.compute_logits(hidden[end - len(targets) : end]).float().log_softmax(1)
                    is_greedy = torch.equal(log_probs.argmax(1), targets)
                    results[i] = log_probs.gather(1, targets[:, None]).sum().item(), is_greedy
                progress.update(len(indices))
        return [results[i] for i in range(len(requests))]

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = False) -> list[float]:
        raise UserError("output_type loglikelihood_rolling is not supported: use --text for perplexity")

    def generate_until(self, requests: list, disable_tqdm: bool = False) -> list[str]:
        raise UserError("output_type generate_until is not supported: evaluate.py only scores given answers")


def run_tasks(model: Any, task_names: list[str], include_path: Path | None, limit: int | None) -> Any:
    with tempfile.TemporaryDirectory() as link_directory:
        search_paths: list[str | Path] = []
        if include_path:  # the harness indexes only *.yaml
            search_paths = [link_directory, include_path]
            for index, path in enumerate(include_path.rglob("*.yml")):
                Path(link_directory, f"{index}.yaml").symlink_to(path.resolve())
        manager = TaskManager(include_path=search_paths, include_defaults=False)
        local_names = set(manager.all_tasks)
        if not set(task_names) <= local_names:  # indexing the built-in tasks is slow
            manager = TaskManager(include_path=search_paths)

        tasks: dict = {}  # by name, so that a task in several groups runs once
        for name in task_names:
            tasks |= load_tasks(manager, name)
    for name in tasks.keys() & local_names:
        validate_task(tasks[name], limit)
    return lm_eval.simple_evaluate(
        model, tasks=list(tasks.values()), task_manager=manager, limit=limit, bootstrap_iters=0
    )


def load_tasks(manager: TaskManager, name: str) -> dict:
    """Load a task, or the tasks of a group."""
    if name not in manager.all_tasks:
        raise UserError(f"--tasks: no built-in task, and no valid YAML file in --include-path, is named {name}")
    try:
        return manager.load([name])["tasks"]
    except Exception as error:  # from datasets, Jinja or the harness's own trial of item 1
        cause = error.__cause__ or error
        raise UserError(f"task {name}: cannot load its data or item 1 ({type(cause).__name__}: {cause})") from None


def validate_task(task: Any, limit: int | None) -> None:
    """Reject what the harness would silently score as wrong, and locate errors in items."""
    config = task.config
    if config.process_results or config.output_type not in ("multiple_choice", "loglikelihood"):
        return
    for key in "doc_to_text", "doc_to_target", "doc_to_choice":
        value = getattr(config, key)
        is_field_name = isinstance(value, str) and value.isidentifier()
        is_constant_target = key == "doc_to_target" and config.doc_to_choice  # checked per item
        if is_field_name and not is_constant_target and value not in task.features:
            raise UserError(f"task {config.task}: {key} {value!r} is not a field ({', '.join(task.features)})")
    for item_number, item in enumerate(itertools.islice(task.eval_docs, limit), 1):
        try:
            validate_item(task, item)
        except Exception as error:  # a template can raise any exception
            raise UserError(f"task {config.task}, item {item_number}: {error}") from None


def validate_item(task: Any, item: dict) -> None:
    context = task.doc_to_text(item)
    target = task.doc_to_target(item)
    if task.multiple_input:  # as in WinoGrande: contexts are choices, and doc_to_text the index
        context, target = target, context
    if not isinstance(context, str):
        raise ValueError(f"the context must be a string, not {context!r}")
    if not task.config.doc_to_choice:
        if not isinstance(target, str) or not target:
            raise ValueError(f"the target must be a non-empty string, not {target!r}")
        return

    choices = task.doc_to_choice(item)
    if not isinstance(choices, list) or not all(isinstance(choice, str) and choice for choice in choices):
        raise ValueError(f"the choices must be a list of non-empty strings, not {choices!r}")
    targets = target if task.multiple_target else [target]
    is_index = [type(x) in (int, bool) and 0 <= x < len(choices) for x in targets]
    if target not in choices and not (is_index and all(is_index)):
        hint = '; doc_to_target: "{{FIELD}}" converts digits to an index' if str(target).isdigit() else ""
        raise ValueError(
            f"the target {target!r} is neither one of the choices {choices!r} nor an integer from 0 to "
            f"{len(choices) - 1}{hint if isinstance(target, str) else ''}"
        )
