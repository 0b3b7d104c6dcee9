"""From the faults that the scan found in rows to findings, by one rule of severity."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gpuready.base.console import plural
from gpuready.data.measure import Tally
from gpuready.data.rows.faults import Effect, Fault, Offline
from gpuready.data.scan import DataScan, SourceScan
from gpuready.findings import Finding, failed, left_out, passed, skipped, skipped_for, warned

MOST_LOST = 0.5  # of the rows, before a run that starts is no longer worth starting


def is_serious(tallies: Iterable[Tally], rows: int) -> bool:
    """The run would crash, or most of those rows would teach it nothing."""
    lost = 0
    for tally in tallies:
        if tally.effect is Effect.STOPS:
            return True
        lost += tally.count if tally.effect.loses_row else 0
    return lost > MOST_LOST * rows


def finding_of(fault: Fault | Tally) -> Finding:
    """For a fault of a whole dataset."""
    report = failed if fault.effect is Effect.STOPS else warned
    return report(fault.code, fault.reason, fault.fix, fault.where)


def stopped(data: DataScan, *codes: str) -> list[Finding]:
    faults = (scan.stopped for scan in data.scans if scan.stopped and scan.stopped.code in codes)
    return list(dict.fromkeys(map(finding_of, faults)))


def tallied(data: DataScan, *codes: str) -> Iterator[Finding]:
    """One finding for each dataset, fault and thing that the trainer does about it."""
    yield from stopped(data, *codes)
    title = data.rules.title
    does = {Effect.STOPS: f"{title} stops at ", Effect.DROPS: f"{title} silently drops "}
    for scan in data.scans:
        for tally in (tally for tally in scan.summary.tallies if tally.code in codes):
            # A trainer that takes only some of the rows may never meet these.
            may_miss = data.rules.resampled and tally.code != "data.syntax"
            is_met = not may_miss or tally.count == scan.rows
            rows = f"{tally.count:,} of {plural(scan.rows, 'row')} of {scan.name}"
            first = ": " if tally.count == 1 else "; in the first, "
            yield (failed if is_met and is_serious([tally], scan.rows) else warned)(
                tally.code,
                does.get(tally.effect, "") + rows + first + tally.reason,
                tally.fix,
                [*tally.where, *scan.places(tally.rows)],
            )


def unread(scan: SourceScan, so_far: str = "") -> Finding:
    assert scan.unchecked
    report = left_out if isinstance(scan.unchecked, Offline) else skipped
    return report(f"{scan.name}: {scan.unchecked.message}{so_far}", scan.unchecked.fix)


def pass_if_fully_read(
    data: DataScan, findings: Iterable[Finding], fine: str, *, tokens: bool = False
) -> list[Finding]:
    """Nothing passes while a dataset, or a part of one, is unchecked."""
    found = list(findings)
    for scan in data.scans:
        if scan.unchecked:
            so_far = f"; in the rows read, {fine}" if scan.rows and fine and not found else ""
            return [*found, unread(scan, so_far)]
        any_read = scan.summary.dropped or scan.measured.examples["kept"].any()
        if scan.stopped or not any_read or (tokens and not scan.summary.lengths):
            faults = [scan.stopped, scan.template_fault, *scan.summary.tallies]
            cause = next((f.code for f in faults if f and f.effect is not Effect.NONE), None)
            return found or [
                skipped_for(cause) if cause else skipped(f"{scan.name} has no row to judge")
            ]
    return found or [passed(fine)]
