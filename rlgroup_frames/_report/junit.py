"""JUnit XML: a test case per check, which fails when it makes the audit fail."""

import re
from xml.etree import ElementTree

from rlgroup_frames._report import sentences
from rlgroup_frames._report.summary import Summary, fails
from rlgroup_frames._words import printable


def as_junit(summary: Summary) -> bytes:
    settings = summary["settings"]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="rlgroup", errors="0")
    for check in summary["checks"]:
        case = ElementTree.SubElement(suite, "testcase", classname="rlgroup", name=check["name"])
        message = _legal(check["message"])
        if check["status"] == "skipped":
            ElementTree.SubElement(case, "skipped", message=message)
        elif check["status"] == "flagged":
            extent = sentences.extent(check, summary)
            if fails(check, settings["fail_on"], settings["only_new"]):
                node = ElementTree.SubElement(
                    case, "failure", type=check["severity"], message=extent
                )
            else:
                node = ElementTree.SubElement(case, "system-out")
            examples = ("  ".join(sentences.example(row, True)) for row in check["examples"])
            lines = [f"{check['severity']}: {extent}", message, *examples, check["action"]]
            node.text = _legal("\n".join(lines))
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))
