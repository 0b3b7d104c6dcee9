"""What the real dataloader gives: labels, end tokens, lengths and padding."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from gpuready.workers.messages.observer import Batches, Example
from gpuready.workers.observer.record import note, settings, wrap
from gpuready.workers.token_store import IGNORED_LABEL

# Of each dataset. The trainer's own preparation takes about a second for each megabyte.
_MOST_ROWS, _MOST_BYTES = 10_000, 16 * 2**20
_MOST_SECONDS = 10  # of CPU time, for reading batches
_LAST_TOKENS = 3  # among which an answer's end token is looked for
_SHOWN = 8


class Sequence(NamedTuple):
    ids: Any
    trained: Any | None  # a mask; None if the batch has no labels


def limit_datasets(module: Any) -> None:
    def limited(rows: Any) -> Any:
        most = min(_MOST_ROWS, _MOST_BYTES * len(rows) // max(rows.data.nbytes, 1) + 1)
        if len(rows) <= most or settings["find"]:
            return rows
        note(rows_read=(most, len(rows)))
        return rows.select(range(most))

    def alone(run: Any, *args: Any, **kwargs: Any) -> Any:
        """Each further process would import the whole trainer again."""
        return run(*args, **{key: value for key, value in kwargs.items() if key != "num_proc"})

    for name in ("map", "filter", "save_to_disk"):
        wrap(module.Dataset, name)(alone)
    wrap(module.DatasetBuilder, "download_and_prepare")(alone)

    @wrap(module.DatasetBuilder, "as_dataset")
    def _(build: Any, *args: Any, **kwargs: Any) -> Any:
        built = build(*args, **kwargs)
        if isinstance(built, dict):
            built.update({split: limited(rows) for split, rows in built.items()})
        return limited(built) if isinstance(built, module.Dataset) else built


def read_batches(trainer: Any, model: Any) -> tuple[Batches, list[Example]]:
    """And the first few examples. `model` is the transformers model within the trainer's."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    listed = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    stops = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
    special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special} | stops
    lengths, tally, ends = Counter[int](), Counter[str](), dict[int, str]()
    first: list[Example] = []
    found: list[Example] = []
    largest, deadline, is_whole = 0, time.process_time() + _MOST_SECONDS, True
    for batch in _one_epoch(trainer):
        for row, padding, examples in _rows(batch, tokenizer.pad_token_id):
            lengths[row] += 1
            tally["padding"] += padding
            for example in examples:
                tally["examples"] += 1
                largest = max(largest, int(example.ids.max()))
                first += [_shown(example, tokenizer)] if len(first) < _SHOWN else []
                if settings["find"] and _holds(tokenizer.decode(example.ids), settings["find"]):
                    found.append(_shown(example, tokenizer))
                if example.trained is None:
                    continue
                trained = example.ids[example.trained]
                last = [n for n in trained[-_LAST_TOKENS:].tolist() if n in special]
                tally.update(labelled=1, trained=len(trained), untrained=int(not len(trained)))
                tally["unended"] += bool(len(trained) and not last)
                end = next((n for n in last if n in stops), last[-1] if last else None)
                if end is not None and end not in ends:
                    ends[end] = tokenizer.decode([end])
        if found or (time.process_time() > deadline and not settings["find"]):
            is_whole = False
            break
    batches: Batches = {
        "is_whole": is_whole,
        "examples": tally["examples"],
        "lengths": lengths,
        "padding": tally["padding"],
        "trained_tokens": tally["trained"] if tally["labelled"] else None,
        "untrained": tally["untrained"],
        "unended": tally["unended"],
        "end_tokens": ends,
        "stop_ids": sorted(stops),
        "largest_id": largest,
        "embedding_rows": model.get_input_embeddings().weight.shape[0],
        "found": found,
    }
    return batches, first


def _one_epoch(trainer: Any) -> Any:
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
        return iter(trainer.get_train_dataloader())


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
            row, marks = row[real], None if trained is None else trained[number][real]
            starts = [0]
            if getattr(positions, "shape", None) == ids.shape:
                starts = (positions[number][real] == 0).nonzero().flatten().tolist() or [0]
            examples = [
                Sequence(row[start:end], None if marks is None else marks[start:end])
                for start, end in itertools.pairwise([*starts, len(row)])
                if len(starts) == 1 or (row[start:end] != pad_id).any()  # a packed row's padding
            ]
            length = sum(len(example.ids) for example in examples)
            yield length, ids.shape[1] - length, examples


def _holds(text: str, parts: list[str]) -> bool:
    return all(part in text for part in parts)


def _shown(example: Sequence, tokenizer: Any) -> Example:
    ids = example.ids.tolist()
    marks = [False] * len(ids) if example.trained is None else example.trained.tolist()
    runs = itertools.groupby(zip(marks, ids, strict=True), lambda pair: pair[0])
    return {
        "input_ids": ids,
        "labels": [token if on else IGNORED_LABEL for on, token in zip(marks, ids, strict=True)],
        "parts": [
            ("trained" if on else "context", tokenizer.decode([token for _, token in run]))
            for on, run in runs
        ],
    }
