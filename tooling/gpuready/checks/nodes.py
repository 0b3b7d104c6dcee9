"""Across machines: is every node ready, are they alike, and can they talk?"""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from gpuready.base.console import plural, say, size
from gpuready.base.errors import UserError
from gpuready.base.files import fingerprint
from gpuready.data.outputs import Outputs
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, passed, skipped, skipped_for, warned
from gpuready.machine.stack import STACK
from gpuready.workers import client
from gpuready.workers.messages.proofs import NODES, Meeting, NodeReport, NodesRequest

_HARMLESS = ("driver", "GPU")  # the run works, at the pace of the slowest
_START_UP_SECONDS = 60


def check_nodes(facts: Facts, cause: Finding | None) -> list[Finding]:
    """`cause` is this node's own. It joins regardless, so that the others learn why."""
    nodes, collective = _judge(facts, cause)
    return [
        *(
            replace(finding, id="run.nodes", title="Every node is ready, and they are alike")
            for finding in nodes
        ),
        replace(collective, id="run.collective", title="An all-reduce gives the right sums"),
    ]


def _judge(facts: Facts, cause: Finding | None) -> tuple[list[Finding], Finding]:
    cluster = facts.options.cluster
    assert cluster is not None
    if (
        facts.options.quick
        or isinstance(facts.target_or_error, UserError)
        or not facts.environment.torch
    ):
        reason = skipped(
            "--quick starts no other process"
            if facts.options.quick
            else "there is no torch to join with"
        )
        return [reason], reason
    if facts.gpus and cluster.processes > len(facts.gpus) and cause is None:
        detail = (
            f"--nproc-per-node is {cluster.processes}, and this node has"
            f" {plural(len(facts.gpus), 'GPU')}"
        )
        cause = failed("run.collective-failed", detail, f"use --nproc-per-node {len(facts.gpus)}")
    say(f"Waiting up to {cluster.join_timeout} s for {plural(cluster.nodes, 'node')} to join...")
    request: NodesRequest = {"report": _own_report(facts, cause), "timeout": cluster.join_timeout}
    limit = 2 * cluster.join_timeout + _START_UP_SECONDS
    reply = client.call_ranks(
        cluster.launcher(facts.interpreter.executable),
        NODES,
        request,
        timeout=limit,
        env=facts.hardware.variables,
    )
    reports = next(filter(None, (answer["reports"] for answer in reply.answers)), None)
    if reports is None:
        return [skipped_for("run.collective-failed")], _not_joined(facts, reply)
    differences = list(_differences(reports, cause))
    collective = cause if cause and cause.code == "run.collective-failed" else _collective(reply)
    return differences, replace(collective, figures={"nodes": reports})


def _own_report(facts: Facts, cause: Finding | None) -> NodeReport:
    packages, recipe = (
        facts.environment.packages,
        facts.project.loaded and facts.project.loaded.recipe,
    )
    compared: dict[str, str | None] = {
        "device": facts.options.device,
        "driver": facts.driver.version if facts.on_gpu else None,
        "GPU": ", ".join(sorted({gpu.name for gpu in facts.hardware.gpus})),
        "torch": str(facts.environment.torch),
        **{name: str(packages[name].version) if name in packages else None for name in STACK},
    }
    if recipe:
        for section, settings in msgspec.to_builtins(recipe).items():
            if section in ("model", "quantization", "lora", "training"):
                compared |= {f"{section}.{key}": str(value) for key, value in settings.items()}
        del compared["training.output_dir"]
        compared["data"] = fingerprint(Outputs.of(facts.project, recipe.data).hashes())[:8]
    problem = f"[{cause.code or cause.id}] {cause.detail}" if cause else None
    return {"node": 0, "host": socket.gethostname(), "cause": problem, "facts": compared}


def _differences(reports: list[NodeReport], own: Finding | None) -> Iterator[Finding]:
    def name(report: NodeReport) -> str:
        return f"node {report['node']} ({report['host']})"

    if own:
        yield skipped_for(own.code or own.id)
        return
    findings = [
        failed(
            "run.nodes-differ", f"{name(report)} is not ready: {report['cause']}", "fix it there"
        )
        for report in reports
        if report["cause"]
    ]
    for fact in dict.fromkeys(fact for report in reports for fact in report["facts"]):
        values = [report["facts"].get(fact) for report in reports]
        usual = Counter(values).most_common(1)[0][0]  # on a tie, the first node's
        like = name(reports[values.index(usual)])
        for report, value in zip(reports, values, strict=True):
            if value != usual and not report["cause"]:
                detail = f"{name(report)} differs in {fact}: {value}, where {like} has {usual}"
                findings.append(
                    (warned if fact in _HARMLESS else failed)(
                        "run.nodes-differ", detail, f"make it like {like}"
                    )
                )
    yield from findings or [
        passed(
            f"{plural(len(reports), 'node')} ready, with the same driver, packages, recipe and data"
        )
    ]


def _not_joined(facts: Facts, reply: client.Reply[Meeting]) -> Finding:
    cluster = facts.options.cluster
    assert cluster is not None
    said = [
        line for line in reply.finished.stderr.splitlines() if "Error" in line or "error:" in line
    ]
    why = (
        reply.error["text"]
        if reply.error
        else (said[-1].strip()[:200] if said else f"torchrun {reply.finished.ending}")
    )
    what = (
        "the nodes joined but cannot talk"
        if reply.answers
        else f"not all {cluster.nodes} nodes joined within {cluster.join_timeout} s"
    )
    fix = (
        "start this on every node, each with its own --node-rank; check"
        " the address, port and firewall"
    )
    return failed("run.collective-failed", f"{what}: {why}", fix)


def _collective(reply: client.Reply[Meeting]) -> Finding:
    if reply.problem:
        problem = reply.error["text"] if reply.error else f"torchrun {reply.finished.ending}"
        fix = (
            "run again with NCCL_DEBUG=INFO; NCCL_SOCKET_IFNAME or"
            " GLOO_SOCKET_IFNAME picks the network"
        )
        return failed("run.collective-failed", f"the all-reduce failed: {problem}", fix)
    if (heard := next(filter(None, (a["all_reduce"] for a in reply.answers)), None)) is None:
        return skipped("not every node is ready for it")
    speed = heard["bytes"] / heard["seconds"] / 1e9
    return passed(
        f"{heard['backend']} sums {size(heard['bytes'])} over {heard['ranks']}"
        f" ranks correctly, at {speed:.2g} GB/s"
    )
