"""Print how often the audit is right, and exit with 1 if a rate is outside its bound.

The logs and measures are those of the tests, so `tests/` must be on PYTHONPATH. All logs are
synthetic, except those in the folder that RLGROUP_CORPUS names.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import calibration
import test_checks
import test_corpus
import test_known_runs
from logs import flagged

import rlgroup_frames as rf

_CORPUS = os.environ.get("RLGROUP_CORPUS") and Path(os.environ["RLGROUP_CORPUS"]).resolve()


class Rate(NamedTuple):
    what: str
    count: int
    total: int
    least: int = 0
    most: float = float("inf")

    @property
    def holds(self):
        return self.least <= self.count <= self.most


def every(what, outcomes):
    """`outcomes` says for each name whether it went right, and all must."""
    wrong = [name for name, is_right in outcomes.items() if not is_right]
    what += f", but not {', '.join(wrong)}" if wrong else ""
    return Rate(what, len(outcomes) - len(wrong), len(outcomes), least=len(outcomes))


def reports():
    caught, quiet = {}, {}
    for name, case in test_known_runs.CASES.items():
        faulty, twin = (test_known_runs.report(name, side) for side in ("faulty", "healthy"))
        caught[name] = case["check"] in test_known_runs.warnings(faulty)
        is_calm = not test_known_runs.warnings(twin)
        quiet[name] = is_calm and case["check"] not in flagged(twin)
    yield every("rebuilt bug reports are caught", caught)
    yield every("of their healthy twins are quiet", quiet)


def planted():
    caught, quiet = {}, {}
    for name, case in test_checks.CASES.items():
        found, _ = test_checks.checked(case.planted, name)
        caught[name] = (found["status"], found["severity"]) == ("flagged", case.severity)
        quiet[name] = test_checks.checked(case.near_miss, name)[0]["status"] == "passed"
    yield every("planted faults are caught", caught)
    yield every("of their near misses are quiet", quiet)


def healthy():
    runs = {seed: calibration.false_alarms(Path(str(seed)), seed) for seed in range(200)}
    for severity, most in {"error": 0, "warning": 4}.items():
        alarmed = {seed: found for seed, found in runs.items() if severity in found.values()}
        what = f"healthy runs have a false {severity}" + (f", by seed {alarmed}" if alarmed else "")
        yield Rate(what, len(alarmed), len(runs), most=most)


def changes():
    yield Rate("drifting runs have a harmful change", calibration.false_changes(200), 200, most=4)
    for groups, size in ((12, 0.3), (64, 0.14)):
        found = calibration.found_drops(groups, size, 30)
        yield Rate(f"drops of {size} are found at {groups} groups a step", found, 30, least=27)


def shuffled():
    alarms = calibration.alarms_on_shuffled_rewards(100)
    yield Rate("runs with shuffled rewards have a suspect phrase", alarms, 100, most=2)


def corpus():
    if not _CORPUS:
        print("No real logs are audited, because RLGROUP_CORPUS is not set.")
        return
    known, others, n_warnings = {}, [], 0
    for name, (_, folder) in test_corpus.entries(_CORPUS).items():
        if name not in test_corpus.UNREADABLE:
            audit, expected = rf.audit(folder), test_corpus.FINDINGS.get(name, set())
            known |= {f"{check} in {name}": check in flagged(audit) for check in sorted(expected)}
            warnings = test_known_runs.warnings(audit)
            others += [f"{check} in {name}" for check in sorted(warnings - expected)]
            n_warnings += len(warnings)
    yield every("known problems of real logs are flagged", known)
    what = "warnings on real logs are about no known problem"
    yield Rate(what + (f": {', '.join(others)}" if others else ""), len(others), n_warnings, most=0)


MEASURES = {f.__name__: f for f in (reports, planted, healthy, changes, shuffled, corpus)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    names = parser.parse_args().measures or list(MEASURES)
    if unknown := set(names) - set(MEASURES):
        parser.error(f"unknown measures: {', '.join(unknown)}")
    all_hold = True
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in names:
            for rate in MEASURES[name]():
                share = rate.count / max(1, rate.total)
                line = f"{share:6.1%} {rate.count:>4} of {rate.total:<4}{rate.what}"
                print(line if rate.holds else f"{line}  OUT OF BOUNDS", flush=True)
                all_hold &= rate.holds
    sys.exit(0 if all_hold else 1)


if __name__ == "__main__":
    main()
