"""JUnit XML with a test case per check. A case fails if its check fails the audit."""

import re
from xml.etree import ElementTree

from rlgroup_frames._report import sentences
from rlgroup_frames._report.result import Result
from rlgroup_frames._words import make_printable


def render_junit(result: Result) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="rlgroup", errors="0")
    for check in result.checks:
        case = ElementTree.SubElement(suite, "testcase", classname="rlgroup", name=check.name)
        message = _make_xml_safe(check.message)
        if check.status == "skipped":
            ElementTree.SubElement(case, "skipped", message=message)
        elif check.status == "flagged":
            extent = sentences.describe_extent(check, result)
            if check.fails(result.settings):
                node = ElementTree.SubElement(case, "failure", type=check.severity, message=extent)
            else:
                node = ElementTree.SubElement(case, "system-out")
            examples = ("  ".join(sentences.describe_example(row, True)) for row in check.examples)
            lines = [f"{check.severity}: {extent}", message, *examples, check.action or ""]
            node.text = _make_xml_safe("\n".join(lines))
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]


def _make_xml_safe(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", make_printable(text))
