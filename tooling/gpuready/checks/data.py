"""Will the data teach what it is meant to? Each row is judged as its trainer will take it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, replace

from gpuready.base.console import plural, size
from gpuready.checks.end_tokens import untrained_end_tokens
from gpuready.checks.framework import check
from gpuready.checks.row_faults import (
    finding_of,
    is_serious,
    pass_if_fully_read,
    stopped,
    tallied,
    unread,
)
from gpuready.data.measure import Tally
from gpuready.data.rows.faults import Effect
from gpuready.data.scan import DataScan, SourceScan
from gpuready.facts.options import Options
from gpuready.findings import (
    Finding,
    failed,
    left_out,
    not_applicable,
    passed,
    skipped,
    skipped_for,
    warned,
)
from gpuready.model.files import ModelFiles
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.trainer import Trainer

_STAND_IN_ERROR = 64  # tokens by which a row may be longer than in the trainer's own template
_TOKENIZER = ("model.tokenizer",)
_PREPARED = ("model.template", "data.files")


@check("config.data", title="The trainer accepts the data settings", needs=["config.recipe"])
def settings(trainer: Trainer) -> Iterable[Finding]:
    rules = trainer.rows
    return rules.faults or [passed(f"{plural(len(rules.sources), 'dataset')} named")]


@check("model.template", title="There is a chat template", needs=_TOKENIZER)
def template(data: DataScan, plan: RunPlan) -> Iterable[Finding]:
    faults = [scan.template_fault for scan in data.opened]
    if findings := list(dict.fromkeys(finding_of(fault) for fault in faults if fault)):
        return [replace(found, where=found.where or plan.base_model.where) for found in findings]
    if scan := next((scan for scan in data.opened if not scan.is_encoded), None):
        if scan.stopped:
            return [skipped_for(scan.stopped.code)]
        return [unread(scan) if scan.unchecked else skipped(f"{scan.name}: no row was read")]
    names = dict.fromkeys(scan.template for scan in data.opened if scan.template)
    return [passed(" and ".join(names)) if names else not_applicable("the data needs none")]


@check("data.files", title="Every dataset can be had, and has rows")
def files(data: DataScan) -> Iterable[Finding]:
    if findings := stopped(data, "data.missing"):
        return findings
    if scan := next((scan for scan in data.scans if scan.unchecked and not scan.reader), None):
        return [unread(scan)]
    train = sum(scan.rows for scan in data.training)
    held = sum(scan.rows for scan in data.scans) - train
    detail = plural(train, "train row") + (f" and {plural(held, 'eval row')}" if held else "")
    download = sum(scan.reader.bytes_to_download for scan in data.scans if scan.reader)
    return [passed(detail + (f" read, and {size(download)} not downloaded" if download else ""))]


@check("data.rows", title="Every row has the form that the trainer reads", after=["data.files"])
def rows(data: DataScan) -> Iterable[Finding]:
    codes = (
        "data.syntax",
        "data.bad-field",
        "data.role-order",
        "data.undefined-tool",
        "data.weight",
    )
    fine = f"every row has the form that {data.rules.title} reads"
    return pass_if_fully_read(data, tallied(data, *codes), fine)


@check(
    "data.template", title="The chat template renders every row", needs=_TOKENIZER, after=_PREPARED
)
def rendering(data: DataScan) -> Iterable[Finding]:
    codes = ("model.no-template", "model.damaged", "data.template-error", "data.reasoning-dropped")
    findings = list(tallied(data, *codes))
    if not findings and all(scan.is_encoded and not scan.template for scan in data.scans):
        return [not_applicable("the data needs no chat template")]
    if not findings and any(scan.stands_in for scan in data.scans):
        return [_for_rehearsal(data.approximate)]
    fine = f"the template renders {plural(sum(s.rows for s in data.scans if s.template), 'row')}"
    return pass_if_fully_read(data, findings, fine, tokens=True)


def _for_rehearsal(reason: str | None) -> Finding:
    """The scan cannot tell. The rehearsal can, so this alone leaves no run unproven."""
    return left_out(f"{reason}; the rehearsal judges this")


def length_histogram(data: DataScan) -> str:
    about = " (approximate)" if data.approximate else ""
    return "\n".join([f"Tokens a row{about}: {data.lengths.describe()}", *data.lengths.histogram()])


@check("data.length", title="Rows fit in the sequence length", needs=_TOKENIZER, after=_PREPARED)
def length(data: DataScan, model: ModelFiles) -> Iterable[Finding]:
    limit = data.length
    about = "; lengths are approximate" if data.approximate else ""
    long = [(s, t) for s in data.scans for t in s.summary.tallies if t.code == "data.truncated"]
    findings = [_too_long(data, long, about, _longer(data, model))] if long else []
    fits = f"every row fits in {limit.key} {limit.value:,}" if limit.value else "no row is cut"
    if (sequences := data.lengths.rows) > sum(scan.rows for scan in data.scans):
        fits += f", as {sequences:,} sequences"
    first, *rest = pass_if_fully_read(data, findings, fits + about, tokens=True)
    return [replace(first, figures={"data": asdict(data.totals)} if data.totals else {}), *rest]


def _too_long(
    data: DataScan, long: list[tuple[SourceScan, Tally]], about: str, fix: str
) -> Finding:
    tallies, total = [tally for _, tally in long], sum(scan.rows for scan in data.scans)
    counts = {effect: sum(t.count for t in tallies if t.effect is effect) for effect in Effect}
    outcomes = {
        Effect.STOPS: "stops at the first",
        Effect.DROPS: "silently drops {:,}",
        Effect.SPOILS: "cuts {:,} until nothing is left to learn",
        Effect.CUTS: "cuts {:,}",
    }
    does = " and ".join(text.format(counts[e]) for e, text in outcomes.items() if counts[e])
    never_stops = counts[Effect.CUTS] and all(map(_is_cut_before_its_end, data.training))
    does += ", so no answer keeps its end token" if never_stops else ""
    detail = (
        f"{sum(counts.values()):,} of {plural(total, 'row')} cannot fit in {data.length.key}"
        f" {data.length.value:,}: {data.rules.title} {does}{about}"
    )
    is_near = data.lengths.percentile(0.5) <= data.limit + _STAND_IN_ERROR
    sure = [] if is_near and any(scan.stands_in for scan, _ in long) else tallies
    places = [place for scan, tally in long for place in scan.places(tally.rows)]
    report = failed if never_stops or is_serious(sure, total) else warned
    return report("data.truncated", detail, fix, places)


def _is_cut_before_its_end(scan: SourceScan) -> bool:
    cut = sum(tally.count for tally in scan.summary.tallies if tally.code == "data.truncated")
    is_known = scan.format and scan.format.has_labels and not (scan.stands_in or scan.unchecked)
    return bool(is_known and cut == scan.rows and not scan.summary.learns_to_stop)


def _longer(data: DataScan, model: ModelFiles) -> str:
    """Only lengths that help, and that the model can take."""
    context, limit = model.config.get("max_position_embeddings"), data.length
    most, every = (data.lengths.percentile(share) + data.rules.reserved for share in (0.99, 1))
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
def tokens(data: DataScan, plan: RunPlan, model: ModelFiles, options: Options) -> Iterable[Finding]:
    findings = [
        *tallied(data, "data.no-eos", "data.double-bos", "data.special-token"),
        *_beyond_embedding(data, model),
        *untrained_end_tokens(data, plan, model, offline=options.quick),
    ]
    if (totals := data.totals) is None:
        return pass_if_fully_read(data, findings, "", tokens=True)
    fine = f"{plural(totals.rows, 'row')} kept, with {totals.tokens:,} tokens"
    fine += f", of which {totals.trained_tokens:,} are trained" if totals.exact else ""
    fine += f"; {plural(totals.dropped, 'row')} dropped" if totals.dropped else ""
    found = pass_if_fully_read(data, findings, fine, tokens=True)
    if found[0].status == "pass" and not totals.exact:
        return [left_out(f"the rehearsal judges which tokens {data.rules.title} trains")]
    return found


def _beyond_embedding(data: DataScan, model: ModelFiles) -> list[Finding]:
    if data.rules.grows_embedding or not (tokenizer := data.tokenizer):
        return []
    largest, rows = max(s.summary.largest_id for s in data.scans), model.config.get("vocab_size")
    if not rows or largest < rows or largest <= max(tokenizer.model.trained_ids, default=0):
        return []
    token = tokenizer.decode([largest])
    detail = f"the rows use token {largest} ({token}), and the embedding has {rows:,} rows"
    return [failed("model.vocab-mismatch", detail, "remove that token from the rows")]


@check(
    "data.split",
    title="Enough rows are left for training and for evaluation",
    needs=_TOKENIZER,
    after=["model.template", "data.rows", "data.template", "data.length"],
)
def split(data: DataScan) -> Finding:
    if scan := next((scan for scan in data.scans if scan.unchecked), None):
        return unread(scan)
    if key := data.rules.resampled:
        return _for_rehearsal(f"{key} changes which rows are trained on")
    if not ((totals := data.totals) and totals.complete):
        return skipped("not every row was read")
    if not totals.sequences and any(s.stands_in and s.summary.dropped for s in data.training):
        return _for_rehearsal(data.approximate)
    if not totals.sequences:
        detail = f"no sequence is left to train on; {plural(totals.eval_rows, 'row')} held out"
        fix = "add rows, or hold fewer out"
        return failed("data.missing", detail, fix, data.rules.sources[0].name.where)
    detail = f"{plural(totals.sequences, 'sequence')} to train on, {totals.eval_rows:,} for eval"
    return passed(detail if totals.exact else f"about {detail}")


@check("data.duplicates", title="No row is repeated", after=["data.files"])
def duplicates(data: DataScan) -> Iterable[Finding]:
    removed = data.rules.removes_duplicates
    fine = "the trainer removes repeated rows" if removed else "no row is repeated"
    return pass_if_fully_read(data, tallied(data, "data.duplicates"), fine)


@check("data.leakage", title="No eval row is in the training set", after=["data.files"])
def leakage(data: DataScan) -> Iterable[Finding]:
    if not any(source.is_eval for source in data.rules.sources):
        return [not_applicable("there is no separate eval set")]
    fine = "no eval prompt is in the training set"
    return pass_if_fully_read(data, tallied(data, "data.leakage"), fine)
