"""Will the data teach what it is meant to? Every row is read."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.facts import Facts
from gpuready.findings import Finding, Place, failed, not_applicable, passed, skipped, warned
from gpuready.model.layers import saved_whole, targeted

if TYPE_CHECKING:
    from gpuready.data.lengths import Lengths
    from gpuready.data.scan import Scan

_MOST_TRUNCATED = 0.05
_Report = Callable[[str, str, str | None, Iterable[Place]], Finding]


def _places(facts: Facts, scan: Scan, lines: Iterable[int]) -> list[Place]:
    from gpuready.data.origins import places

    return places(facts.project, scan.path, scan.sha256, lines)


def _tallied(facts: Facts, code: str, report: _Report, fix: str) -> list[Finding]:
    """One finding for all the rows of both files that have this problem, or none."""
    tallies = [
        (scan, scan.summary.problems[code])
        for scan in facts.scans.both
        if code in scan.summary.problems
    ]
    if not tallies:
        return []
    count, reason = sum(tally.count for _, tally in tallies), tallies[0][1].reason
    fix = tallies[0][1].fix or fix
    where = [place for scan, tally in tallies for place in _places(facts, scan, tally.lines)]
    return [
        report(
            code, reason if count == 1 else f"{count:,} rows; in the first, {reason}", fix, where
        )
    ]


@check("data.files", title="The data files exist and have rows", needs=["config.recipe"])
def files(facts: Facts) -> Finding:
    from gpuready.data.outputs import Outputs

    data = facts.recipe.data
    outputs = Outputs.of(facts.project, data)
    prepare = facts.project.command("prepare")
    for key, path in (("dataset_path", outputs.train), ("eval_path", outputs.eval)):
        if not path.is_file() and getattr(data, key):
            fix = (
                prepare if data.sources else f"correct data.{key}, or run `{prepare} --source FILE`"
            )
            return failed(
                "data.missing",
                f"there is no file {short_path(path)}",
                fix,
                facts.recipe_place(f"data.{key}"),
            )
    train, evaluation = facts.scans.train, facts.scans.eval
    for scan in (train, evaluation) if data.eval_path and data.eval_split else (train,):
        if scan and not scan.summary.records:
            fix = "give it rows" + ("" if scan is train else ", or take data.eval_path out")
            return failed(
                "data.missing", f"{short_path(scan.path)} has no rows", fix, [Place.of(scan.path)]
            )
    held_out = f"{evaluation.summary.records:,} eval rows" if evaluation else "no eval set"
    return passed(f"{plural(train.summary.records, 'train row')} and {held_out}")


@check("data.fresh", title="The prepared data matches its sources", needs=["data.files"])
def fresh(facts: Facts) -> Finding:
    from gpuready.data.manifest import Settings, hash_inputs, input_files, read_manifest
    from gpuready.data.outputs import Outputs

    project, data = facts.project, facts.recipe.data
    outputs = Outputs.of(project, data)
    if (manifest := read_manifest(outputs)) is None:
        return not_applicable("the files were not made by prepare")
    again = manifest.flags.arguments(project)
    if facts.scans.hashes != manifest.outputs:
        fix = (
            "carry your edits into the sources and run"
            f" `{project.command('prepare', *again, '--force')}`"
        )
        return failed(
            "data.stale",
            "the prepared files have been edited since",
            f"{fix}, or delete {outputs.manifest.name} to keep them",
        )
    settings = Settings.of(data, manifest.flags)
    if changed := [
        name
        for name in settings.__struct_fields__
        if getattr(settings, name) != getattr(manifest.settings, name)
    ]:
        return failed(
            "data.stale", f"data.{changed[0]} has changed since", project.command("prepare", *again)
        )
    inputs = hash_inputs(input_files(settings.patterns, project.root, outputs), project.root)
    if not inputs and manifest.inputs:
        return skipped("the sources are not on this machine")
    if changed := sorted({name for name, _ in inputs.items() ^ manifest.inputs.items()}):
        detail = (
            f"{plural(len(changed), 'source file')} changed, came or went"
            " since the data was prepared"
        )
        return failed(
            "data.stale",
            detail,
            project.command("prepare", *again),
            [Place.of(project.resolve(name)) for name in changed],
        )
    origins = [plural(len(inputs), "unchanged source file")] * bool(inputs)
    origins += [f"{name} at commit {commit:.8}" for name, commit in manifest.datasets.items()]
    return passed(f"prepared from {' and '.join(origins)}")


@check("data.rows", title="Every row is well formed", needs=["data.files"])
def rows(facts: Facts) -> Iterable[Finding]:
    convert = (
        f"correct those rows; `{facts.project.command('prepare')} --source"
        " FILE` converts other layouts"
    )
    return [
        *_tallied(facts, "data.syntax", failed, "correct those lines"),
        *_tallied(facts, "data.bad-field", failed, convert),
        *_tallied(
            facts,
            "data.role-order",
            failed,
            "alternate user and assistant, and end with the assistant",
        ),
        *_tallied(
            facts,
            "data.undefined-tool",
            warned,
            "give those rows the `tools` that the model will be shown when it is used",
        ),
        *_tallied(
            facts,
            "data.weight",
            warned,
            "flag only answers, each as 0 or 1, and leave one in each row to be trained",
        ),
    ] or [passed(f"every row is a well-formed {' or '.join(_kinds(facts))}")]


def _kinds(facts: Facts) -> list[str]:
    summaries = [scan.summary for scan in facts.scans.both]
    chats, documents = any(s.chats for s in summaries), any(s.documents for s in summaries)
    return ["conversation"] * chats + ["document"] * documents


def _lengths(facts: Facts) -> Lengths:
    from gpuready.data.lengths import Lengths

    return Lengths(scan.summary.lengths for scan in facts.scans.both)


@check(
    "data.template",
    title="The chat template keeps what each row says",
    needs=["data.files", "model.template"],
)
def rendering(facts: Facts) -> Iterable[Finding]:
    fix = "correct those rows, or use a model or a model.chat_template that supports them"
    if _kinds(facts) == ["document"]:
        return [not_applicable("plain text needs no chat template")]
    rendered = sum(scan.summary.rendered for scan in facts.scans.both)
    fine = (
        passed(f"the chat template renders {plural(rendered, 'row')}")
        if rendered
        else skipped("no row is valid")
    )
    earlier = "the model is used that way too; to train it, add a row that ends with that message"
    return [
        *_tallied(facts, "data.template-error", failed, fix),
        *_tallied(facts, "data.reasoning-dropped", warned, earlier),
    ] or [fine]


@check(
    "data.length",
    title="The rows fit in the sequence length",
    needs=["data.files", "model.template"],
)
def length(facts: Facts) -> Finding:
    lengths, limit, scans = _lengths(facts), facts.recipe.model.max_seq_length, facts.scans.both
    if not lengths.rows:
        return skipped("no row could be tokenized")
    cut = {
        scan.path: tally.count
        for scan in scans
        if (tally := scan.summary.problems.get("data.truncated"))
    }
    if not cut and (split := sum(scan.summary.split for scan in scans)):
        return passed(
            f"nothing is cut off: {plural(split, 'document')} split, for"
            f" {plural(lengths.rows, 'sequence')} of at most {limit:,} tokens in all"
        )
    if not cut:
        return passed(
            f"every row fits in {limit:,} tokens; {lengths.percentile(0.99):,} would keep 99%"
        )
    chats = sum(scan.summary.rendered for scan in scans)
    detail = f"{sum(cut.values()):,} of {plural(chats, 'row')} run past max_seq_length {limit:,}"
    if lost := sum(scan.summary.untrained for scan in scans):
        detail += f", and {lost:,} with no answer left will be dropped"
    most, every = lengths.percentile(0.99), lengths.percentile(1)
    fix = f"a max_seq_length of {most} keeps 99% of rows whole, and {every} keeps all"
    many = (
        sum(cut.values()) > _MOST_TRUNCATED * chats or not facts.scans.train.summary.trained_tokens
    )
    (finding,) = _tallied(facts, "data.truncated", warned, fix)
    return (failed if many else warned)("data.truncated", detail, fix, finding.where)


def length_histogram(facts: Facts) -> str:
    lengths = _lengths(facts)
    return "\n".join([f"Tokens a row: {lengths.describe()}", *lengths.histogram()])


@check(
    "data.tokens",
    title="The right tokens are trained, up to an end token",
    needs=["data.files", "model.template"],
)
def tokens(facts: Facts) -> Iterable[Finding]:
    tokenizer, train = facts.tokenizer, facts.scans.train.summary
    if not _lengths(facts).rows:
        return [skipped("no row could be tokenized")]
    stops = (
        " or ".join(tokenizer.decode([number]) for number in sorted(tokenizer.stop_ids))
        or "an eos_token"
    )
    findings = [
        *_tallied(
            facts,
            "data.no-eos",
            failed,
            f"use a chat template that ends each answer with {stops}, or set model.eos_token to the"
            " token that this one ends them with",
        ),
        *_untrained_end_tokens(facts),
        *_tallied(
            facts, "data.double-bos", warned, "remove one, from the text or the chat template"
        ),
        *_tallied(
            facts,
            "data.special-token",
            warned,
            "remove it; the template adds those that are needed",
        ),
    ]
    largest, size = (
        max(s.summary.largest_id for s in facts.scans.both),
        facts.model.config.get("vocab_size"),
    )
    if size and largest >= max(size, max(tokenizer.trained_ids, default=0) + 1):
        detail = (
            f"the data uses token {largest} ({tokenizer.decode([largest])}), and"
            f" the embedding has {size} rows"
        )
        findings.append(failed("model.vocab-mismatch", detail, "remove that token from the rows"))
    if train.lengths and not train.trained_tokens and "data.truncated" not in train.problems:
        findings.append(
            failed(
                "data.bad-field", "no token would be trained", "give some answer a weight above 0"
            )
        )
    unit = "document" if _kinds(facts) == ["document"] else "answer"
    ends = " or ".join(tokenizer.decode([n]) for n in sorted(train.end_tokens)) or stops
    return findings or [
        passed(f"{train.trained_tokens:,} tokens are trained, and each {unit} ends in {ends}")
    ]


def _untrained_end_tokens(facts: Facts) -> Iterator[Finding]:
    """A base model has rows for its chat tokens, but may never have seen them."""
    from gpuready.model.embeddings import frozen_untrained_layer

    model, tokenizer, section = facts.model, facts.tokenizer, facts.recipe.model
    chosen = bool(section.chat_template or section.eos_token)
    if model.bytes_to_download and not chosen:
        return
    lora, shapes = facts.recipe.lora, model.weights.shapes
    trained = {
        t.removesuffix(".weight") for n in lora.modules_to_save for t in saved_whole(n, shapes)
    }
    with contextlib.suppress(re.error):  # which the check of the targets reports
        trained.update(*targeted(lora.target_modules, shapes).values())
    for token in sorted(facts.scans.train.summary.end_tokens - {*tokenizer.trained_ids}):
        text = tokenizer.decode([token])
        if model.bytes_to_download and facts.options.quick:
            yield skipped(f"--quick uses no network, so the embedding of {text} was not read")
            continue
        if layer := frozen_untrained_layer(model, tokenizer, token, trained, only_zero=not chosen):
            fix = (
                f"add {text} to model.special_tokens, which trains its rows; or add {layer} to"
                " lora.modules_to_save; or use the model's instruct variant"
            )
            if (own := tokenizer.own_eos_token) and own != text:
                fix = f"set model.eos_token to {own} with model.chat_template chatml; or {fix}"
            yield failed(
                "data.no-eos",
                f"answers end in {text}, whose row in {layer} was never trained and stays frozen,"
                " so the model cannot learn to stop",
                fix,
                facts.recipe_place(
                    "model.eos_token" if section.eos_token else "model.chat_template"
                ),
            )


@check("data.duplicates", title="No row is repeated", needs=["data.files"])
def duplicates(facts: Facts) -> Finding:
    import numpy as np

    count, where = 0, []
    for scan in facts.scans.both:
        lines, digests, _ = scan.identities().T
        repeats = np.delete(lines, np.unique(digests, return_index=True)[1])
        count += len(repeats)
        where += _places(facts, scan, repeats)
    if count:
        fix = f"remove them, as `{facts.project.command('prepare')}` does"
        return warned(
            "data.duplicates",
            f"{plural(count, 'row')} of the same content as an earlier one",
            fix,
            where,
        )
    return passed("no row is repeated")


@check("data.leakage", title="No eval row is in the training set", needs=["data.files"])
def leakage(facts: Facts) -> Finding:
    import numpy as np

    if (evaluation := facts.scans.eval) is None:
        return not_applicable("there is no eval set")
    lines, digests, prompts = evaluation.identities().T
    _, train_digests, train_prompts = facts.scans.train.identities().T
    same_row, same_prompt = np.isin(digests, train_digests), np.isin(prompts, train_prompts)
    if not same_prompt.any():
        return passed("no eval prompt is in the training set")
    detail = (
        f"the training set holds the prompt of {same_prompt.sum():,} of"
        f" {plural(len(lines), 'eval row')}"
    )
    detail += f", and {same_row.sum():,} of those whole" if same_row.any() else ""
    where = _places(facts, evaluation, [*lines[same_row], *lines[same_prompt & ~same_row]])
    fix = f"remove them from one side, or let `{facts.project.command('prepare')}` make the split"
    return (failed if same_row.any() else warned)("data.leakage", detail, fix, where)
