"""The verdict as JUnit XML: a test for the whole, and one for each thing that is gated."""

from statistics import median
from xml.etree import ElementTree

from mambatile_suites.core.status import Status
from mambatile_suites.gate.findings import Finding, Pair
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.verdict import Verdict
from mambatile_suites.gate.wording import one_line

TAGS = {Status.FAILED: "failure", Status.CANNOT_JUDGE: "error", Status.NOISY: "error"}


def render(run: Run, verdict: Verdict) -> str:
    suite = ElementTree.Element("testsuite", name="mambatile", timestamp=one_line(run.date[:19]))
    found: dict[Pair, list[Finding]] = {}
    for finding in verdict.findings:
        if finding.status != Status.PASSED:
            found.setdefault((finding.impl, finding.case), []).append(finding)

    overall = [] if verdict.status == Status.PASSED else [Finding(verdict.status, verdict.headline)]
    whole = _test(suite, "verdict", "verdict", overall + found.pop(("", ""), []))
    ElementTree.SubElement(whole, "system-out").text = verdict.headline
    for row in verdict.rows:
        if row.gated:
            test = _test(suite, row.impl, row.case, found.pop((row.impl, row.case), []))
            test.set("time", f"{median(row.new.seconds):.9f}")
            if row.timing is None and len(test) == 0:
                ElementTree.SubElement(test, "skipped", message="The numbers are right; speed not gated.")
    for skip in run.header.skipped:
        if (skip.impl, skip.case) not in found:
            test = _test(suite, skip.impl, skip.case, [])
            ElementTree.SubElement(test, "skipped", message=one_line(f"{skip.kind}: {skip.reason}"))
    for checked in run.header.checked:
        if checked.passed > 0 and not checked.failures:
            _test(suite, checked.impl, f"equivalence ({checked.how})", [])
    for (impl, case), findings in found.items():
        _test(suite, impl, case or "coverage", findings)

    suite.set("tests", str(len(suite)))
    for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _test(suite: ElementTree.Element, group: str, name: str, findings: list[Finding]) -> ElementTree.Element:
    test = ElementTree.SubElement(suite, "testcase", classname=one_line(group), name=one_line(name))
    if findings:
        problem = ElementTree.SubElement(test, TAGS[findings[0].status], message=one_line(findings[0].summary))
        lines = (line for each in findings for line in (each.summary, *each.details, each.command) if line)
        problem.text = "\n".join(map(one_line, lines))
    return test
