"""Print how often the audit is right, and exit with 1 if a rate is outside its bound.

The logs and measures are those of the tests, so `tests/` must be on PYTHONPATH. All logs are
synthetic, except those in the folder that RLGROUP_CORPUS names.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import calibration
import free_wording
import polars as pl
from checks import test_checks
from leads import test_corpus, test_known_runs
from logs import flagged, read_lines
from measures.test_named_behaviors import find_marks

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


def reports(_):
    caught, quiet = {}, {}
    for name, case in test_known_runs.CASES.items():
        faulty, twin = (test_known_runs.report(name, side) for side in ("faulty", "healthy"))
        caught[name] = case["check"] in test_known_runs.warnings(faulty)
        is_calm = not calibration.alarms(twin)
        quiet[name] = is_calm and case["check"] not in flagged(twin)
    yield every("rebuilt bug reports are caught", caught)
    yield every("of the matching healthy logs are quiet", quiet)


def score_cases(folder, words):
    """`words` name each case's cause. Its logs are in NAME/faulty and NAME/healthy."""
    named, warned, quiet = {}, {}, {}
    for name in words:
        lead = calibration.naming_lead(rf.audit(folder / name / "faulty"), words[name])
        named[name], warned[name] = bool(lead), bool(lead) and lead["severity"] != "info"
        quiet[name] = not calibration.alarms(rf.audit(folder / name / "healthy"))
    yield every(f"causes in {folder.name} are among the first three leads", named)
    yield every("are warnings there", warned)._replace(least=0)
    yield every("of the matching healthy logs have no warning", quiet)


def more_reports(_):
    return score_cases(calibration.MORE_REPORTS, calibration.more_reports())


def own_cases(folder):
    """Cases that nothing was tuned on have no bounds."""
    words = {case["name"]: case["must_mention"] for case in read_lines(folder / "cases.jsonl")}
    return (rate._replace(least=0) for rate in score_cases(folder, words))


def planted(_):
    caught, quiet = {}, {}
    for name, case in test_checks.CASES.items():
        found, _ = test_checks.checked(case.planted, name)
        caught[name] = (found["status"], found["severity"]) == ("flagged", case.severity)
        quiet[name] = test_checks.checked(case.near_miss, name)[0]["status"] == "passed"
    yield every("planted faults are caught", caught)
    yield every("of their near misses are quiet", quiet)


def healthy(first_seed):
    seeds = range(first_seed, first_seed + 200)
    runs = {seed: calibration.false_alarms(Path(str(seed)), seed) for seed in seeds}
    for severity, most in {"error": 0, "warning": 4}.items():
        alarmed = {seed: found for seed, found in runs.items() if severity in found.values()}
        what = f"healthy runs have a false {severity}" + (f", by seed {alarmed}" if alarmed else "")
        yield Rate(what, len(alarmed), len(runs), most=most)


def changes(first_seed):
    alarms = calibration.false_changes(200, first_seed)
    yield Rate("drifting runs have a harmful change", alarms, 200, most=4)
    for groups, size in ((12, 0.3), (64, 0.14)):
        found = calibration.found_drops(groups, size, 30, first_seed)
        yield Rate(f"drops of {size} are found at {groups} groups a step", found, 30, least=27)


def shuffled(first_seed):
    alarms = calibration.alarms_on_shuffled_rewards(100, first_seed)
    yield Rate("runs with shuffled rewards have a suspect phrase", alarms, 100, most=2)


def corpus(_):
    if not _CORPUS:
        print("No real logs are audited, because RLGROUP_CORPUS is not set.")
        return
    known, others, n_warnings = {}, [], 0
    for name, (_, folder) in test_corpus.entries(_CORPUS).items():
        if name not in test_corpus.UNREADABLE:
            audit, expected = rf.audit(folder), test_corpus.FINDINGS.get(name, set())
            known |= {f"{check} in {name}": check in flagged(audit) for check in sorted(expected)}
            # A symptom that is merged into its cause is no warning of its own.
            warnings = set(audit.leads.filter(pl.col("severity") != "info")["check"])
            others += [f"{check} in {name}" for check in sorted(warnings - expected)]
            n_warnings += len(warnings)
    yield every("known problems of real logs are flagged", known)
    what = "warnings on real logs are about no known problem"
    yield Rate(what + (f": {', '.join(others)}" if others else ""), len(others), n_warnings, most=0)


def themes(first_seed):
    if not _CORPUS:
        print("Nothing is planted into real responses, because RLGROUP_CORPUS is not set.")
        return
    for rate in free_wording.measure_rates(_CORPUS, range(first_seed, first_seed + 10)):
        yield Rate(*rate)


def score_behaviors(file):
    """Each line has `origin`, `messages`, and `labels`: true or false by behavior."""
    examples = read_lines(file)
    marks = find_marks([example["messages"] for example in examples])
    verdicts = defaultdict(list)
    for example, marked in zip(examples, marks, strict=True):
        for name, label in example["labels"].items():
            for origin in ("", f" ({example['origin']})"):
                verdicts[name + origin].append((bool(label), name in marked))
    for what, pairs in sorted(verdicts.items()):
        right = pairs.count((True, True))
        yield Rate(f"precision of {what}", right, right + pairs.count((False, True)))
        yield Rate(f"recall of {what}", right, right + pairs.count((True, False)))


MEASURES = {
    f.__name__: f
    for f in (reports, more_reports, planted, healthy, changes, shuffled, corpus, themes)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument(
        "--first-seed", type=int, default=0, metavar="N", help="draw fresh runs, from this seed on"
    )
    parser.add_argument(
        "--cases",
        type=lambda path: Path(path).resolve(),
        metavar="FOLDER",
        help="score a folder laid out like tests/data/more-reports, by `must_mention`",
    )
    parser.add_argument(
        "--behaviors",
        type=lambda path: Path(path).resolve(),
        metavar="FILE",
        help="score the named behaviors against labeled conversations",
    )
    options = parser.parse_args()
    names = options.measures or ([] if options.cases or options.behaviors else list(MEASURES))
    if unknown := set(names) - set(MEASURES):
        parser.error(f"unknown measures: {', '.join(unknown)}")
    if options.cases and not (options.cases / "cases.jsonl").is_file():
        parser.error(f"{options.cases} has no cases.jsonl")
    if options.behaviors and not options.behaviors.is_file():
        parser.error(f"{options.behaviors} is no file")
    measured = [MEASURES[name](options.first_seed) for name in names]
    measured += [own_cases(options.cases)] if options.cases else []
    measured += [score_behaviors(options.behaviors)] if options.behaviors else []
    all_hold = True
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for rates in measured:
            for rate in rates:
                share = f"{rate.count / rate.total:.1%}" if rate.total else "-"
                line = f"{share:>6} {rate.count:>4} of {rate.total:<4}{rate.what}"
                print(line if rate.holds else f"{line}  OUT OF BOUNDS", flush=True)
                all_hold &= rate.holds
    sys.exit(0 if all_hold else 1)


if __name__ == "__main__":
    main()
