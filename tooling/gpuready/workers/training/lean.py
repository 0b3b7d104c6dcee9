"""A forward pass that spends nothing on padding or on untrained positions' logits.

Each shortcut is taken only for an architecture on which it has just been shown to change nothing.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

import torch
from transformers.modeling_outputs import CausalLMOutput

from gpuready.workers.messages.training import ModelJob
from gpuready.workers.token_store import IGNORED_LABEL
from gpuready.workers.training import patches
from gpuready.workers.training.attention import Rows, attend_by_row
from gpuready.workers.training.loss import summed_loss
from gpuready.workers.training.model import read_config
from gpuready.workers.training.small_model import make_small_model

_TOLERANCE = 1e-3
_TRIAL_LENGTHS, _TRIAL_WINDOW = (11, 4, 7), 3
# Their effect begins thousands of positions into a batch, where the trial does not reach.
_ONLY_WHEN_LONG = ("attention_chunk_size", "attn_temperature_tuning", "llama_4_scaling_beta")


class Shortcuts(NamedTuple):
    chunked_loss: bool = False
    flat_rows: bool = False


def find_shortcuts(job: ModelJob) -> Shortcuts:
    """Those with which a small copy has the loss and gradients of the model's own code."""
    settings = str(read_config(job).get_text_config().to_dict())
    may_flatten = job["attention"] in (None, "sdpa", "eager") and not job["trust_remote_code"]
    may_flatten &= not any(name in settings for name in _ONLY_WHEN_LONG)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        small = make_small_model(job, window=_TRIAL_WINDOW)
        if small is None or (own := _trial(small, Shortcuts())) is None:
            return Shortcuts()
        for shortcuts in (
            Shortcuts(True, may_flatten),
            Shortcuts(True),
            Shortcuts(False, may_flatten),
        ):
            if (ours := _trial(small, shortcuts)) and all(map(_agree, own, ours)):
                return shortcuts
    return Shortcuts()


def _trial(small: Any, shortcuts: Shortcuts) -> tuple[Any, Any] | None:
    """The loss and the embedding's gradient, which every layer has a part in."""
    model = copy.deepcopy(small).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() > 1:  # large enough that attention is sharp and a soft cap binds
            torch.nn.init.normal_(parameter, std=2 * parameter.shape[-1] ** -0.5)
    torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.5)
    ids = torch.randint(3, 64, (len(_TRIAL_LENGTHS), max(_TRIAL_LENGTHS)))
    mask = torch.arange(ids.shape[1]) < torch.tensor(_TRIAL_LENGTHS)[:, None]
    labels = ids.masked_fill(~mask | (ids % 4 == 0), IGNORED_LABEL)
    try:
        take_shortcuts(model, shortcuts)
        loss = model(input_ids=ids, attention_mask=mask.long(), labels=labels).loss
        return loss.detach(), torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]
    except Exception:  # any model's code may refuse in any way
        return None


def _agree(own: Any, ours: Any) -> bool:
    return bool((own - ours).norm() <= _TOLERANCE * own.norm())


def take_shortcuts(model: Any, shortcuts: Shortcuts) -> None:
    """For transformers' model, before peft wraps it. Its batches must be padded on the right."""
    if not any(shortcuts):
        return
    if shortcuts.flat_rows:
        patches.replace_attention(model, attend_by_row)
    own = model.forward

    @functools.wraps(own)
    def forward(
        input_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        **options: Any,
    ) -> Any:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if labels is None:
            return own(**inputs, **options)
        if shortcuts.flat_rows:
            rows = Rows(attention_mask.sum(1).tolist(), labels.device)
            # Nothing predicts a row's first token, and least of all the row before it.
            labels = rows.flatten(labels).masked_fill(rows.positions == 0, IGNORED_LABEL)
            inputs = {"input_ids": rows.flatten(input_ids), "position_ids": rows.positions[None]}
            options["rows"] = rows
        if not shortcuts.chunked_loss:
            return own(**inputs, labels=labels, **options)
        return CausalLMOutput(loss=_loss(model, own, inputs | options, labels))

    model.forward = forward


def _loss(model: Any, own: Any, inputs: dict[str, Any], labels: Any) -> Any:
    head, config, caught = model.get_output_embeddings(), model.config.get_text_config(), []

    def catch(_: Any, arguments: tuple[Any, ...]) -> Any:
        """Keep what the head is given, and leave it one position to work on."""
        caught.append(arguments[0])
        return arguments[0][:, :1]

    items = inputs.pop("num_items_in_batch", None)
    with head.register_forward_pre_hook(catch):
        outputs = own(**inputs)
    hidden, targets = caught.pop()[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    trained = (targets != IGNORED_LABEL).nonzero()[:, 0]
    hidden, targets = hidden[trained], targets[trained]
    loss = summed_loss(head, config, hidden, targets) / (len(targets) if items is None else items)
    if torch.is_tensor(balance := getattr(outputs, "aux_loss", None)):
        loss = loss + config.router_aux_loss_coef * balance
    return loss
