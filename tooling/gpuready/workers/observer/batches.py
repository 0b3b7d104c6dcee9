"""What the real dataloader gives: labels, end tokens, lengths and padding."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from gpuready.workers.messages.observer import Batches, Example
from gpuready.workers.observer import script
from gpuready.workers.observer.record import CannotObserve, settings, wrap
from gpuready.workers.token_store import IGNORED_LABEL

_MOST_SECONDS = 10  # of CPU time, for reading batches
_LAST_TOKENS = 3  # among which an answer's end token is looked for
_SHOWN = 8
_tokenizers: list[Any] = []  # the last that was made


class Sequence(NamedTuple):
    ids: list[int]
    trained: list[bool] | None  # None if the batch has no labels


def follow_tokenizers(module: Any) -> None:
    """A program need not give its tokenizer to the trainer."""

    @wrap(module.PreTrainedTokenizerBase, "__init__")
    def _(make: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        make(tokenizer, *args, **kwargs)
        _tokenizers[:] = [tokenizer]

    def marked(add: Any, *args: Any, **kwargs: Any) -> Any:
        if script.is_users(script.caller()):
            script.mark("add_tokens")
        return add(*args, **kwargs)

    for name in ("add_tokens", "add_special_tokens"):
        wrap(module.PreTrainedTokenizerBase, name)(marked)


class Tally:
    def __init__(self, model: Any, batch_size: int, tokenizer: Any = None):
        """`model` is the transformers model within whatever wraps it."""
        known = getattr(tokenizer, "tokenizer", tokenizer)
        if not (
            known := known if hasattr(known, "eos_token_id") else next(iter(_tokenizers), None)
        ):
            raise CannotObserve("it has no tokenizer of transformers'")
        self._tokenizer, self._batch_size = known, batch_size
        self._rows = model.get_input_embeddings().weight.shape[0]
        listed = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self._stops = {known.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        added = known.added_tokens_decoder
        self._special = {number for number in added if added[number].special} | self._stops
        self._lengths, self._widths = Counter[int](), set[int]()
        self._counts, self._ends, self._beyond = Counter[str](), dict[int, str](), set[int]()
        self.first: list[Example] = []
        self.found: list[Example] = []

    def add(self, batch: Any) -> None:
        if isinstance(batch, list) and all(isinstance(r, Mapping) and "prompt" in r for r in batch):
            for row in batch:  # the trainer makes its own answers
                ids = self._tokenizer(_as_text(row["prompt"], self._tokenizer))["input_ids"]
                self._lengths[len(ids)] += 1
                self._widths.add(len(ids))
                self._add_example(Sequence(ids, None))
        rows = list(_rows(batch, self._tokenizer.pad_token_id))
        # A batch without padding is one row that holds all of its own.
        is_flat = len(rows) == 1 and "position_ids" in batch and len(rows[0][2]) > 1
        parts = min(self._batch_size, len(rows[0][2])) if is_flat else 1
        for length, padding, examples in rows:
            self._lengths.update((length + part) // parts for part in range(parts))
            self._widths.add(-(-(length + padding) // parts))
            self._counts["padding"] += padding
            for example in examples:
                self._add_example(example)

    def _add_example(self, example: Sequence) -> None:
        counts, tokenizer, wanted = self._counts, self._tokenizer, settings["find"]
        counts["examples"] += 1
        self._beyond.update(token for token in example.ids if token >= self._rows)
        if len(self.first) < _SHOWN:
            self.first.append(_shown(example, tokenizer))
        if wanted and (
            counts["examples"] == wanted
            if isinstance(wanted, int)
            else all(map(tokenizer.decode(example.ids).__contains__, wanted))
        ):
            self.found.append(_shown(example, tokenizer))
        if example.trained is None:
            return
        places = [place for place, is_trained in enumerate(example.trained) if is_trained]
        counts.update(labelled=1, trained=len(places), untrained=int(not places))
        last = [example.ids[place] for place in places[-_LAST_TOKENS:]]
        if last := [token for token in last if token in self._special]:
            end = next((token for token in last if token in self._stops), last[-1])
            self._ends[end] = self._ends.get(end) or tokenizer.decode([end])
        elif places:
            counts["unended"] += 1
            counts["earlier"] += any(example.ids[n] in self._stops for n in places if n)
            counts["masked"] += bool(self._stops & {*example.ids[places[-1] + 1 :][:_LAST_TOKENS]})

    def batches(self, share: float) -> Batches:
        counts, tokenizer = self._counts, self._tokenizer
        return {
            "share": share,
            "examples": counts["examples"],
            "lengths": self._lengths,
            "widths": sorted(self._widths),
            "padding": counts["padding"],
            "trained_tokens": counts["trained"] if counts["labelled"] else None,
            "untrained": counts["untrained"],
            "unended": counts["unended"],
            "masked_ends": counts["masked"],
            "earlier_ends": counts["earlier"],
            "end_tokens": self._ends,
            "eos": tokenizer.eos_token,
            "pads_with_eos": tokenizer.pad_token_id in self._stops,
            "unembedded": [tokenizer.decode([token]) for token in sorted(self._beyond)[:_SHOWN]],
            "embedding_rows": self._rows,
            "found": self.found,
        }


def read_batches(trainer: Any, model: Any) -> tuple[Batches, list[Example]]:
    """And the first few examples."""
    tokenizer = getattr(trainer, "processing_class", None)
    tally = Tally(model, trainer.args.per_device_train_batch_size, tokenizer)
    loader, deadline = _train_loader(trainer), time.process_time() + _MOST_SECONDS
    batches = loader
    if settings["find"] and isinstance(
        settings["find"], int
    ):  # in the dataset's order, which the sampler shuffles
        batches = (loader.collate_fn([row]) for row in loader.dataset)
    for count, batch in enumerate(batches, 1):
        tally.add(batch)
        if tally.found or (time.process_time() > deadline and not settings["find"]):
            return tally.batches(count / (length_of(loader) or math.inf)), tally.first
    return tally.batches(1), tally.first


def _as_text(prompt: Any, tokenizer: Any) -> Any:
    if isinstance(prompt, str) or not tokenizer.chat_template:
        return str(prompt)
    return tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)


def length_of(loader: Any) -> int | None:
    """None for a stream."""
    try:
        return len(loader)
    except TypeError:
        return None


def _train_loader(trainer: Any) -> Any:
    """Without accelerate, which would give this process only its share, and move it to the GPU."""

    def unchanged(loader: Any, **_: Any) -> Any:
        return loader

    with (
        mock.patch.multiple(trainer.accelerator, prepare=unchanged, prepare_data_loader=unchanged),
        mock.patch.multiple(
            trainer.args,
            dataloader_num_workers=0,
            dataloader_prefetch_factor=None,
            dataloader_persistent_workers=False,
        ),
    ):
        return trainer.get_train_dataloader()


def sides(batch: Any) -> Iterator[tuple[str, Any, Any | None, Any | None]]:
    """The prefix, ids, attention mask and trained positions of each set of sequences in it."""
    for key in batch if isinstance(batch, Mapping) else ():
        if key.endswith("input_ids") and getattr(ids := batch[key], "ndim", 0) == 2:
            prefix = key.removesuffix("input_ids")
            mask, labels, completion = (
                tensor
                if getattr(tensor := batch.get(prefix + name), "shape", 0) == ids.shape
                else None
                for name in ("attention_mask", "labels", "completion_mask")
            )
            trained = None if completion is None else completion.bool()
            yield prefix, ids, mask, trained if labels is None else labels != IGNORED_LABEL


def _rows(batch: Any, pad_id: int | None) -> Iterator[tuple[int, int, list[Sequence]]]:
    """Each row's length and padding, and the examples that are packed into it."""
    every = list(sides(batch))
    labelled = [side for side in every if side[3] is not None and "kl_" not in side[0].lower()]
    for prefix, ids, mask, trained in labelled or every:
        positions = batch.get(f"{prefix}position_ids")
        for number, row in enumerate(ids):
            real = slice(None) if mask is None else mask[number] != 0
            row = row[real].tolist()
            marks = None if trained is None else trained[number][real].tolist()
            starts = [0]
            if getattr(positions, "shape", None) == ids.shape:
                starts = (positions[number][real] == 0).nonzero().flatten().tolist() or [0]
            examples = [
                Sequence(row[start:end], None if marks is None else marks[start:end])
                for start, end in itertools.pairwise([*starts, len(row)])
                if len(starts) == 1 or {*row[start:end]} != {pad_id}  # a packed row's padding
            ]
            length = sum(len(example.ids) for example in examples)
            yield length, ids.shape[1] - length, examples


def _shown(example: Sequence, tokenizer: Any) -> Example:
    ids, marks = example.ids, example.trained or [False] * len(example.ids)
    runs = itertools.groupby(zip(marks, ids, strict=True), lambda pair: pair[0])
    return {
        "input_ids": ids,
        "labels": [token if on else IGNORED_LABEL for on, token in zip(marks, ids, strict=True)],
        "parts": [
            ("trained" if on else "context", tokenizer.decode([token for _, token in run]))
            for on, run in runs
        ],
    }
