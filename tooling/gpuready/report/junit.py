"""The report as JUnit XML, for CI systems."""

from __future__ import annotations

from xml.etree import ElementTree

from gpuready.base.console import printable
from gpuready.findings import Finding, Report
from gpuready.report.terminal import describe


def render(report: Report) -> str:
    suite = ElementTree.Element("testsuite", name=report.title, tests=str(len(report.checks)))
    for finding in report.checks:
        case = ElementTree.SubElement(
            suite, "testcase", classname=finding.family, name=finding.id, time=str(finding.seconds)
        )
        text = _xml_text(describe(finding) + (f"\nfix: {finding.fix}" if finding.fix else ""))
        tag = _tag(finding, report)
        element = ElementTree.SubElement(case, tag)
        element.text = text
        if tag != "system-out":
            element.set("message", _xml_text(finding.detail))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _tag(finding: Finding, report: Report) -> str:
    if finding.status == "skip" or finding.ignored:
        return "skipped"
    if finding.blocks(strict=bool(report.extra.get("strict"))):
        return "error" if finding.status == "error" else "failure"
    return "system-out"


def _xml_text(text: str) -> str:
    return printable(text).replace("\ufffe", "").replace("\uffff", "")
