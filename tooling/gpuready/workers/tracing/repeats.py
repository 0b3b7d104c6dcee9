"""Layers repeat, so only the first and the last of each kind run. The first stands for the rest."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from gpuready.workers.tracing.ledger import Entry, Ledger

_POSITION = re.compile("idx|index|layer_id|layer_num")


@dataclass(eq=False)
class Kind:
    first: Any
    skipped: int = 0
    # What the first layer did in the latest forward pass.
    ledger: Ledger | None = None
    kept: list[Entry] = field(default_factory=list)
    others: tuple[Any, ...] | None = None  # of its outputs, if it gives a tuple
    has_gradient: bool = False


def layers_of(model: Any) -> dict[str, Any]:
    """The text model's, by name."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not re.search("vision|visual|audio", name)
    ]
    whole = [stack for stack in stacks if len(stack[1]) == depth]
    name, stack = (whole or stacks or [("", ())])[0]
    return {f"{name}.{index}": layer for index, layer in enumerate(stack)}


def skip_repeats(model: Any, trains: Callable[[str], bool], checkpoints: bool) -> list[Kind]:
    """Before an adapter is added. `trains` says of a weight's name whether that learns."""
    types = getattr(model.config.get_text_config(), "layer_types", None) or []
    groups: dict[Hashable, list[Any]] = {}
    has_gradient = checkpoints  # which asks for one of the embedding's output
    for index, (name, layer) in enumerate(layers_of(model).items()):
        weights = tuple(
            (own, weight.shape, trains(f"{name}.{own}")) for own, weight in layer.named_parameters()
        )
        key = (has_gradient, str(types[index : index + 1]), weights, _settings(layer))
        groups.setdefault(key, []).append(layer)
        has_gradient |= any(is_trained for *_, is_trained in weights)
    kinds = [Kind(layers[0], len(layers[1:-1])) for layers in groups.values()]
    for kind, layers in zip(kinds, groups.values(), strict=True):
        if kind.skipped:
            _replace_call(kind.first, kind, _run_and_remember)
        for layer in layers[1:-1]:
            for table in (layer._modules, layer._parameters, layer._buffers):
                table.clear()
            _replace_call(layer, kind, _repeat)
    return kinds


def _settings(layer: Any) -> tuple[object, ...]:
    return tuple(
        (type(module), name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | str | None) and not _POSITION.search(name)
    )


def _replace_call(layer: Any, kind: Kind, call: Callable[..., Any]) -> None:
    """`__call__`, and not `forward`, since checkpointing happens in it."""
    own = type(layer)

    def replaced(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        return call(kind, lambda x: own.__call__(self, x, *args, **kwargs), hidden_states)

    layer.__class__ = type(own.__name__, (own,), {"__call__": replaced})


def _run_and_remember(kind: Kind, run: Callable[[Any], Any], hidden: Any) -> Any:
    assert kind.ledger
    entries = kind.ledger.entries
    start = len(entries)
    outputs = run(hidden.clone())  # the copy outlives the call only if the layer keeps its input
    hidden, kind.others = (outputs[0], outputs[1:]) if type(outputs) is tuple else (outputs, None)
    kind.has_gradient = hidden.requires_grad
    output = kind.ledger.entry_of(hidden)
    kind.kept = [entry for entry in entries[start:] if entry.copies and entry is not output]
    return outputs


def _repeat(kind: Kind, _: Callable[[Any], Any], hidden: Any) -> Any:
    hidden = _Skipped.apply(hidden, torch.empty(0, requires_grad=kind.has_gradient), kind)
    return hidden if kind.others is None else (hidden, *kind.others)


class _Skipped(torch.autograd.Function):  # type: ignore[misc]
    """It holds what the first of its kind keeps, until the backward pass gives it gradients."""

    @staticmethod
    def forward(context: Any, hidden: Any, _weight: Any, kind: Kind) -> Any:
        assert kind.ledger
        context.kind = kind
        for entry in kind.kept:
            kind.ledger.repeat(entry, 1)
        return torch.empty_like(hidden)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        kind = context.kind
        for entry in kind.kept:
            kind.ledger.repeat(entry, -1)
        trained = (weight for weight in kind.first.parameters() if weight.requires_grad)
        kind.ledger.add("gradients", sum(w.numel() * w.element_size() for w in trained))
        return gradient, None, None
