"""Will another trainer's data teach what it is meant to? Rows are judged by its own rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from gpuready.base.console import plural, size
from gpuready.checks.framework import check
from gpuready.checks.trainer_config import trainer_of
from gpuready.data.rows.faults import Effect, Fault
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, skipped_for, warned

if TYPE_CHECKING:
    from gpuready.data.lengths import Lengths
    from gpuready.data.rows.scan import SourceScan, Tally

_MOST_LOST = 0.5  # of the rows, before a run that starts is no longer worth starting
_ROW_CODES = ("data.syntax", "data.bad-field", "data.role-order")
_TOKENIZER = ("config.data", "model.tokenizer")
_PREPARED = ("model.template", "data.files")


def _finding(fault: Fault) -> Finding:
    report = failed if fault.effect is Effect.STOPS else warned
    return report(str(fault.code), fault.reason, fault.fix, fault.where)


def _stopped(scans: Iterable[SourceScan], *codes: str) -> list[Finding]:
    faults = (scan.stopped for scan in scans if scan.stopped and scan.stopped.code in codes)
    return list(dict.fromkeys(map(_finding, faults)))


def _stands_in(scan: SourceScan) -> bool:
    return bool(scan.format and scan.format.stands_in)


def _tallied(facts: Facts, *codes: str) -> Iterator[Finding]:
    """One finding for each dataset, fault and thing that the trainer does about it."""
    yield from _stopped(facts.rows.scans, *codes)
    title = facts.rows.rules.title
    for scan in facts.rows.scans:
        for (code, effect), tally in scan.tallies.items():
            # What a stand-in refuses says nothing of the trainer's own template.
            if code not in codes or (code == "data.template-error" and _stands_in(scan)):
                continue
            rows = f"{tally.count:,} of {plural(scan.rows, 'row')} of {scan.source.name.value}"
            does = {Effect.STOPS: f"{title} stops at ", Effect.DROPS: f"{title} silently drops "}
            detail = f"{does.get(effect, '')}{rows}" + (
                ": " if tally.count == 1 else "; in the first, "
            )
            lost = effect is not Effect.NONE and tally.count > _MOST_LOST * scan.rows
            report = failed if lost or effect is Effect.STOPS else warned
            fault = tally.first
            yield report(code, detail + fault.reason, fault.fix, [*fault.where, *tally.places])


def _unless_open(
    facts: Facts, findings: Iterable[Finding], fine: str, *, tokens: bool = False
) -> list[Finding]:
    """Nothing passes while a dataset, or a part of one, is unchecked."""
    found = list(findings)
    for scan in facts.rows.scans:
        name = scan.source.name.value
        if scan.unchecked:
            so_far = f"; in the rows read, {fine}" if scan.rows and not found else ""
            return [*found, skipped(f"{name}: {scan.unchecked.reason}{so_far}", scan.unchecked.fix)]
        if scan.stopped or not (scan.digests or scan.dropped) or (tokens and not scan.lengths):
            faults = [scan.stopped, scan.template_fault, *(t.first for t in scan.tallies.values())]
            cause = next((f.code for f in faults if f and f.effect is not Effect.NONE), None)
            return found or [
                skipped_for(cause) if cause else skipped(f"{name} has no row to judge")
            ]
    return found or [passed(fine)]


@check("config.data", title="The trainer accepts the data settings", needs=["config.recipe"])
def settings(facts: Facts) -> Iterable[Finding]:
    rules = trainer_of(facts).rows
    return rules.faults or [passed(f"{plural(len(rules.sources), 'dataset')} named")]


@check("model.template", title="There is a chat template", needs=_TOKENIZER)
def template(facts: Facts) -> Iterable[Finding]:
    if mismatch := facts.rows.rules.model_fault(facts.model):
        return [mismatch]
    scans = facts.rows.opened
    faults = [s.template_fault or (s.format and s.format.template_warning) for s in scans]
    if findings := list(dict.fromkeys(_finding(fault) for fault in faults if fault)):
        return findings
    if unknown := next((scan for scan in scans if not scan.is_encoded), None):
        if unknown.stopped:
            return [skipped_for(str(unknown.stopped.code))]
        why = unknown.unchecked
        return [skipped(f"{unknown.source.name.value}: {why.reason if why else 'no row was read'}")]
    names = dict.fromkeys(scan.template for scan in scans if scan.template)
    return [passed(" and ".join(names)) if names else not_applicable("the data needs none")]


@check("data.files", title="Every dataset can be had, and has rows", needs=["config.data"])
def files(facts: Facts) -> Iterable[Finding]:
    scans = facts.rows.scans
    if findings := _stopped(scans, "data.missing"):
        return findings
    for scan in scans:
        if scan.unchecked and not scan.reader:
            return [
                skipped(f"{scan.source.name.value}: {scan.unchecked.reason}", scan.unchecked.fix)
            ]
    train, held = (sum(s.rows for s in scans if s.source.is_eval == kind) for kind in (False, True))
    detail = f"{plural(len(scans), 'dataset')}; {plural(train, 'train row')}"
    detail += f" and {plural(held, 'eval row')} read" if held else " read"
    download = sum(scan.reader.dataset.bytes_to_download for scan in scans if scan.reader)
    return [passed(detail + (f", and {size(download)} not downloaded" if download else ""))]


@check(
    "data.rows",
    title="Every row has the fields that the trainer reads",
    needs=["config.data"],
    after=["data.files"],
)
def rows(facts: Facts) -> Iterable[Finding]:
    fine = f"every row has the form that {facts.rows.rules.title} reads"
    return _unless_open(facts, _tallied(facts, *_ROW_CODES), fine)


@check(
    "data.template", title="The chat template renders every row", needs=_TOKENIZER, after=_PREPARED
)
def rendering(facts: Facts) -> Iterable[Finding]:
    scans = facts.rows.scans
    if all(scan.is_encoded and not scan.template for scan in scans):
        return [not_applicable("the data needs no chat template")]
    findings = list(_tallied(facts, "data.template-error"))
    if not findings and any(map(_stands_in, scans)):
        return [skipped(str(facts.rows.approximate))]
    fine = (
        f"the template renders {plural(sum(s.lengths.total() for s in scans if s.template), 'row')}"
    )
    return _unless_open(facts, findings, fine, tokens=True)


def _lengths(facts: Facts) -> Lengths:
    from gpuready.data.lengths import Lengths

    return Lengths(scan.lengths for scan in facts.rows.scans)


def length_histogram(facts: Facts) -> str:
    lengths, about = _lengths(facts), " (approximate)" * bool(facts.rows.approximate)
    return "\n".join([f"Tokens a row{about}: {lengths.describe()}", *lengths.histogram()])


@check("data.length", title="Rows fit in the sequence length", needs=_TOKENIZER, after=_PREPARED)
def length(facts: Facts) -> Iterable[Finding]:
    scan, limit = facts.rows, facts.plan.max_seq_length
    about = f"; lengths are approximate: {scan.approximate}" if scan.approximate else ""
    long = [t for s in scan.scans for (code, _), t in s.tallies.items() if code == "data.truncated"]
    findings = [_too_long(facts, long, about)] if long else []
    fits = f"every row fits in {limit.key} {limit.value:,}" if limit.value else "no row is cut"
    first, *rest = _unless_open(facts, findings, fits + about, tokens=True)
    return [replace(first, figures={"data": asdict(scan.totals)} if scan.totals else {}), *rest]


def _too_long(facts: Facts, tallies: list[Tally], about: str) -> Finding:
    scan, limit = facts.rows, facts.plan.max_seq_length
    total = sum(source.rows for source in scan.scans)
    counts = {e: sum(t.count for t in tallies if t.first.effect is e) for e in Effect}
    outcomes = {
        Effect.STOPS: "stops at the first",
        Effect.DROPS: "silently drops {:,}",
        Effect.SPOILS: "cuts {:,} until nothing is left to learn",
        Effect.CUTS: "cuts {:,}",
    }
    does = " and ".join(text.format(counts[e]) for e, text in outcomes.items() if counts[e])
    detail = (
        f"{sum(counts.values()):,} of {plural(total, 'row')} cannot fit in {limit.key}"
        f" {limit.value:,}: {scan.rules.title} {does}{about}"
    )
    lost = counts[Effect.DROPS] + counts[Effect.SPOILS]
    report = failed if (counts[Effect.STOPS] and not about) or lost > _MOST_LOST * total else warned
    places = [place for tally in tallies for place in tally.places]
    return report("data.truncated", detail, _longer(facts), places)


def _longer(facts: Facts) -> str:
    """Only lengths that help, and that the model can take."""
    lengths, limit = _lengths(facts), facts.plan.max_seq_length
    context = facts.model.config.get("max_position_embeddings")
    most, every = (lengths.percentile(share) + facts.rows.rules.reserved for share in (0.99, 1))
    offers = [
        f"{needed} to keep {share} whole"
        for needed, share in {most: "99% of the rows", every: "every row"}.items()
        if (limit.value or 0) < needed and not (isinstance(context, int) and needed > context)
    ]
    raised = f"set {limit.key} to {' or '.join(offers)}, or " if offers else ""
    return f"{raised}shorten those rows"


@check(
    "data.tokens",
    title="Answers are trained, and end in a token that stops generation",
    needs=_TOKENIZER,
    after=_PREPARED,
)
def tokens(facts: Facts) -> Iterable[Finding]:
    scan, totals = facts.rows, facts.rows.totals
    findings = list(_tallied(facts, "data.no-eos", "data.double-bos", "data.special-token"))
    findings += _beyond_embedding(facts)
    if totals is None:
        return _unless_open(facts, findings, "", tokens=True)
    about = "" if totals.exact else "about "
    fine = f"{about}{plural(totals.rows, 'row')} kept, with {totals.tokens:,} tokens"
    if all(source.format and source.format.has_labels for source in scan.scans):
        fine += f", of which {totals.trained_tokens:,} are trained"
    fine += f"; {plural(totals.dropped, 'row')} dropped" if totals.dropped else ""
    if not findings and any(map(_stands_in, scan.scans)):
        return [skipped(str(scan.approximate))]
    return _unless_open(facts, findings, fine, tokens=True)


def _beyond_embedding(facts: Facts) -> list[Finding]:
    scan, rows = facts.rows, facts.model.config.get("vocab_size")
    worst = max(scan.scans, key=lambda source: source.largest_id)
    if scan.rules.grows_embedding or not (worst.format and worst.is_encoded):
        return []
    largest, tokenizer = worst.largest_id, worst.format.tokenizer
    token = tokenizer.decode([largest])
    fix = scan.rules.new_token_fix if token in tokenizer.new_tokens else None
    if rows and largest >= rows:
        detail = f"the rows use token {largest} ({token}), and the embedding has {rows:,} rows"
        return [failed("model.vocab-mismatch", detail, fix or "remove that token from the rows")]
    detail = f"the template adds the token {token}, which this model has never seen"
    return [warned("model.vocab-mismatch", detail, fix)] if fix else []


@check(
    "data.split",
    title="Enough rows are left for training and for evaluation",
    needs=_TOKENIZER,
    after=["model.template", "data.rows", "data.template", "data.length"],
)
def split(facts: Facts) -> Finding:
    scan, totals = facts.rows, facts.rows.totals
    if not totals or not totals.complete or any(source.unchecked for source in scan.scans):
        return skipped("not every row was read")
    if not totals.sequences:
        detail = f"no sequence is left to train on; {plural(totals.eval_rows, 'row')} held out"
        fix = f"add rows, hold fewer out, or with packing lower {facts.plan.max_seq_length.key}"
        return failed("data.missing", detail, fix, scan.rules.sources[0].name.where)
    detail = f"{plural(totals.sequences, 'sequence')} to train on, {totals.eval_rows:,} for eval"
    return scan.rules.eval_fault(scan.divided[1], facts.plan) or passed(detail)


@check("data.duplicates", title="No row is repeated", needs=["config.data"], after=["data.files"])
def duplicates(facts: Facts) -> Iterable[Finding]:
    removed = facts.rows.rules.removes_duplicates
    fine = "the trainer removes repeated rows" if removed else "no row is repeated"
    return _unless_open(facts, _tallied(facts, "data.duplicates"), fine)


@check(
    "data.leakage",
    title="No eval row is in the training set",
    needs=["config.data"],
    after=["data.files"],
)
def leakage(facts: Facts) -> Iterable[Finding]:
    if not any(source.is_eval for source in facts.rows.rules.sources):
        return [not_applicable("there is no separate eval set")]
    fine = "no eval prompt is in the training set"
    return _unless_open(facts, _tallied(facts, "data.leakage"), fine)


CHECKS = (template, files, rows, rendering, length, tokens, split, duplicates, leakage)
