"""Does the trainer's cache of prepared rows hide a change to the data?"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gpuready.base.commands import short_path
from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.findings import Finding, Place, failed, not_applicable, passed, skipped, warned
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.trainer import Trainer

if TYPE_CHECKING:
    from gpuready.data.scan import DataScan, Totals

_CODE = "data.stale-cache"
_MOST_BYTES = 32 * 2**20  # of a cache whose text is compared: a few million tokens
_MARGIN = 0.9  # for counts that are estimates


@check(
    "data.cache",
    title="No cache hides a change to the data",
    needs=["config.data"],
    after=["model.tokenizer", "data.files", "data.rows"],
)
def cache(plan: RunPlan, trainer: Trainer) -> Finding:
    if (setting := plan.data_cache) is None:
        return not_applicable("the trainer has no prepared rows to load")
    if (folder := setting.value) is None:
        return skipped(f"we cannot tell whether the run loads one of the caches in {setting.key}")
    import pyarrow

    loads = f"the run loads {short_path(folder)} ({setting.key}) in place of the data"
    fix = f"delete {short_path(folder)}, so that the run prepares the data again"
    try:
        files = [pyarrow.memory_map(str(path)) for path in sorted(folder.rglob("data-*.arrow"))]
        tables = [pyarrow.ipc.open_stream(file).read_all() for file in files]
    except (pyarrow.ArrowException, OSError):
        tables = []
    if not tables or not any(folder.rglob("state.json")):  # which is written last
        return failed(_CODE, f"{loads}, and it is incomplete", fix, setting.where)
    data = trainer.scan(plan)
    if data.totals is None:  # a trainer may not open the data while it has a cache
        overrides = (*trainer.project.overrides, f"{setting.key}=null")
        project = replace(trainer.project, overrides=overrides)
        data = type(trainer)(project, trainer.offline, trainer.environment).scan(plan)
    if not (data.totals and data.totals.complete):
        return skipped(f"{loads}, which could not be read whole to compare with it")
    if change := _other_counts(plan, data.totals, tables):
        return warned(_CODE, f"{loads}, and {change}", fix, setting.where)
    if not _can_compare_text(plan, data, tables):
        return skipped(f"{loads}; no size differs, and the text was not compared", fix)
    if absent := list(_absent_rows(plan, data, _phrases_in(tables, trainer))):
        change = f"it lacks the present text of {plural(len(absent), 'row')}"
        return warned(_CODE, f"{loads}, and {change}", fix, [*setting.where, *absent[:5]])
    return passed(f"{loads}, and no size or text differs")


def _other_counts(plan: RunPlan, totals: Totals, tables: list[Any]) -> str | None:
    rows = sum(table.num_rows for table in tables)
    # A cache may hold the eval rows too, and its rows may be packed.
    counts = [totals.rows, totals.rows + totals.eval_rows]
    is_packed = plan.fills_rows and rows < counts[0]
    is_near = _MARGIN * counts[0] <= rows <= counts[1] + totals.dropped
    if not is_packed and rows not in counts and (totals.exact or not is_near):
        return f"it has {plural(rows, 'row')} where the data now gives {counts[1]:,}"
    is_unpadded = plan.method == "pretrain" or (plan.method == "sft" and not is_packed)
    if totals.exact and is_unpadded and not totals.eval_rows:
        chunks = (chunk for table in tables for chunk in table["input_ids"].chunks)
        if (tokens := sum(len(chunk.flatten()) for chunk in chunks)) != totals.tokens:
            return f"it has {tokens:,} tokens where the data now gives {totals.tokens:,}"
    return None


def _can_compare_text(plan: RunPlan, data: DataScan, tables: list[Any]) -> bool:
    """Not where the trainer takes a sample of the rows, or cuts plain text into blocks."""
    kept = sum(int(scan.measured.examples["kept"].sum()) for scan in data.scans)
    takes_all = data.totals is not None and kept == data.totals.rows + data.totals.eval_rows
    is_small = sum(table.nbytes for table in tables) <= _MOST_BYTES
    return takes_all and is_small and plan.method != "pretrain"


def _phrases(text: str) -> set[int]:
    """Each run of three words, which a template around the text leaves as it is."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    return set(map(hash, zip(words, words[1:], words[2:], strict=False)))


def _phrases_in(tables: list[Any], trainer: Trainer) -> set[int]:
    found: set[int] = set()
    for table in tables:
        for name in table.column_names:
            if name.endswith("input_ids"):
                texts = map(trainer.tokenizer.decode, table[name].to_pylist())
            elif "int" not in str(table[name].type):  # some methods cache text, and not tokens
                texts = map(" ".join, map(_texts, table[name].to_pylist()))
            else:
                continue
            for text in texts:
                found |= _phrases(text)
    return found


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _absent_rows(plan: RunPlan, data: DataScan, cached: set[int]) -> Iterator[Place]:
    """By the end of each prompt and answer, since a template may leave out what comes before."""
    for scan in data.training:
        examples = scan.measured.examples
        is_whole = examples["kept"] & (examples["longest"] < _MARGIN * data.limit)
        whole = set(examples["row"][is_whole].tolist()) - set(examples["row"][~is_whole].tolist())
        for number, row in enumerate(scan.reader.rows() if scan.reader else ()):
            if number not in whole or not scan.format:
                continue
            content = scan.format.read(row.value)
            is_pair = plan.sequences_a_row == 2 and isinstance(content.answer, list | tuple)
            for part in (content.prompt, *(content.answer if is_pair else [content.answer])):
                text = next((t for t in reversed([*_texts(part)]) if " " in t), "")
                text = text.rpartition("</think>")[2].strip()
                # A template writes JSON in its own way.
                if not text.startswith(("{", "[")) and not _phrases(text) <= cached:
                    yield from scan.places([number])
                    break
