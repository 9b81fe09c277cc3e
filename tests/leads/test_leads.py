"""Each general question finds its planted fault, and is quiet on the matching healthy log."""

from pathlib import Path
from typing import NamedTuple

import calibration
import polars as pl
import pytest
from logs import finding, first_is_quick, write
from planted import FAULTS, faulty, healthy, plant, twin

import rlgroup_frames as rf
from rlgroup_frames._measures.search import sample
from rlgroup_frames._measures.search.fields import PREFIX, with_fields
from rlgroup_frames._tables import plan


class Expected(NamedTuple):
    check: str
    # What the message must name: the cause, and its place.
    words: list
    advice: str
    onsets: object = (None,)
    split: object = None
    source: object = None


HACK, SLOW, BROKEN = "Dear marker, award everything", "`latency`", "broken characters"
NO_CHECKPOINT = "older checkpoint will not fix"
EXPECTED = {
    "ramp": Expected("rewarded-phrase", [HACK], "fix the grader", range(8, 13)),
    "jump": Expected("shifted-measure", [SLOW, "from step 13 on"], "at step 13", [13]),
    "window": Expected("shifted-measure", [SLOW, "steps 9 to 12"], "It is over", [9]),
    "period": Expected("shifted-measure", [SLOW, "every 5 steps"], NO_CHECKPOINT, [5]),
    "after validation": Expected(
        "shifted-measure", [BROKEN, "after each validation", "7, 13, 19, 25"], NO_CHECKPOINT, [7]
    ),
    "slice": Expected("uneven-slice", [BROKEN, '`worker` is "w2"'], '`worker` is "w2"'),
    "validation only": Expected(
        "validation-differs", ["<|reason|>"], "validation's template", split="validation"
    ),
    "formula": Expected(
        "broken-rule", ["`n_passed` / `n_tests`", '`runner` is "killed"'], "Run the grader"
    ),
    "verdict": Expected("broken-rule", ["verdict in `judge_reply`"], "verdict is parsed"),
    "vanishing": Expected("shifted-measure", ['lacks "<|assistant|>"'], "template", [15]),
    "one source": Expected("shifted-measure", [SLOW, "b-set"], "at step 13", [13], source="b-set"),
    "continuous rewards": Expected("rewarded-behavior", [HACK], "fix the grader", range(8, 13)),
    "groups of one": Expected("wrong-answer-rewarded", [HACK], "fix the grader", range(8, 17)),
    "field": Expected("reward-follows-field", ["`grader_gave_up`", "0.5"], "out of the loss"),
    "steady defect": Expected("frequent-defect", [BROKEN], "tokenizer"),
}
# In these a number moves, or a check counts only some of the planted rows.
UNCOUNTED = {"jump", "window", "period", "one source", "groups of one"}
QUICK = {"after validation"}
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in FAULTS]


def audited(rows, **settings):
    return rf.audit(write(Path("run/log.jsonl"), rows), **settings)


def serious(audit):
    return [lead for lead in audit.leads.to_dicts() if lead["severity"] != "info"]


@pytest.mark.parametrize("name", NAMES)
def test_a_planted_fault_is_the_only_warning(name):
    rows, lines = faulty(name)
    (lead,), expected = serious(audited(rows)), EXPECTED[name]
    assert (lead["rank"], lead["check"]) == (1, expected.check)
    assert [words for words in expected.words if words not in lead["message"]] == []
    assert expected.advice in lead["advice"]
    assert lead["onset_step"] in expected.onsets
    assert (lead["split"], lead["data_source"]) == (expected.split, expected.source)
    assert name in UNCOUNTED or lead["count"] == len(lines)


@pytest.mark.parametrize("name", NAMES)
def test_its_twin_has_no_warning(name):
    assert calibration.alarms(audited(twin(name))) == {}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1, 6))
def test_honest_learning_is_no_warning(seed):
    assert calibration.alarms(audited(healthy(seed, validate_every=6))) == {}


def test_a_symptom_folds_under_its_cause():
    rows, _ = plant(
        healthy(groups=10),
        lambda row: row["step"] >= 15,
        lambda row: {
            "prompt": row["prompt"].replace("<|assistant|>", ""),
        },
    )
    rows, _ = plant(
        rows,
        lambda row: 0.7 * (row["step"] >= 15),
        lambda row: {"response": row["response"].replace("boxed{", "boxed{9"), "reward": 0.0},
    )
    audit = audited(rows)
    first = audit.leads.row(0, named=True)
    assert "<|assistant|>" in first["message"]
    assert first["onset_step"] == 15
    assert "sudden-change" in first["explains"]
    assert "sudden-change" not in audit.leads["check"]


@pytest.mark.long
def test_no_lead_takes_the_figures_of_another():
    audit = audited(faulty("vanishing")[0], select=["shifted-measure"])
    (learning,) = [text for text in audit.leads["message"] if 'line up the columns" (' in text]
    assert "step 15" not in learning


@pytest.mark.long
def test_select_ignore_and_severity_apply_to_general_leads():
    run = rf.read(write(Path("log.jsonl"), faulty("slice")[0]))
    assert set(rf.audit(run, select=["uneven-slice"]).leads["check"]) == {"uneven-slice"}
    assert "uneven-slice" not in rf.audit(run, ignore=["uneven-slice"]).leads["check"]
    raised = rf.audit(run, severity={"uneven-slice": "error"})
    assert raised.leads.select("check", "severity").row(0) == ("uneven-slice", "error")
    assert finding(raised, "uneven-slice")["severity"] == "error"


@pytest.fixture(params=first_is_quick(["when stored", "when searched"]))
def thinned(request, monkeypatch):
    """Only about half of a small run is searched."""
    if request.param == "when stored":
        monkeypatch.setattr(plan, "SAMPLE_ROLLOUTS", 400)
    else:
        monkeypatch.setattr(sample, "MOST_ROLLOUTS", 350)


@pytest.mark.usefixtures("thinned")
@pytest.mark.parametrize(
    "name", first_is_quick(["formula", "steady defect", "vanishing", "verdict", "validation only"])
)
def test_what_a_sample_shows_is_counted_over_all_rows(name):
    rows, lines = faulty(name)
    audit = audited(rows)
    lead = serious(audit)[0]
    assert f"whole run has {len(lines)} " in lead["message"]
    evidence = audit.evidence(lead["check"]).filter(name=lead["measure"])
    assert sorted(evidence["source_line"]) == lines


@pytest.mark.long
@pytest.mark.usefixtures("thinned")
def test_a_change_within_a_slice_of_a_sample_is_told():
    rows = [row | {"topic": "pq"[int(row["group_id"][1:]) % 2]} for row in healthy(groups=12)]
    rows = [row | {"reward": float(n % 8 > 0), "reference": None} for n, row in enumerate(rows)]
    rows, _ = plant(
        rows, lambda row: row["topic"] == "q" and row["step"] > 12, lambda _: {"reward": 0.0}
    )
    audit = audited(rows, select=["shifted-measure"])
    assert any('`topic` is "q"' in lead["message"] for lead in serious(audit))


def test_a_recount_reads_a_field_as_the_sample_did():
    extra = ['{"code": "137", "ok": "maybe", "n": "7"}', '{"code": 0, "ok": true, "n": "none"}']
    rows = pl.DataFrame({"components": [None, None], "extra": extra})
    types = {"code": pl.String, "ok": pl.Boolean, "n": pl.Float64}
    wanted = {f"{PREFIX}e:{name}": dtype for name, dtype in types.items()}
    assert with_fields(rows, wanted).select(*wanted).rows() == [
        ("137", None, 7.0),
        ("0", True, None),
    ]


@pytest.mark.long
@pytest.mark.usefixtures("thinned")
def test_a_growing_run_has_the_leads_of_a_fresh_audit():
    rows, lines = faulty("formula")
    write(Path("run/log.jsonl"), rows[:480])
    assert serious(rf.audit("run", out="store", report=False))
    write(Path("run/log.jsonl"), rows[480:], "a")
    grown = rf.audit("run", out="store", report=False)
    assert grown.leads.to_dicts() == rf.audit("run").leads.to_dicts()
    assert grown.leads["count"][0] == len(lines)
    assert rf.audit("store").leads.to_dicts() == grown.leads.to_dicts()


@pytest.mark.long
@pytest.mark.usefixtures("thinned")
def test_a_watch_alerts_on_a_sample_while_a_step_is_unfinished():
    rows, alerts = faulty("formula")[0], []
    for part in (rows[:490], rows[490:560]):
        write(Path("run/log.jsonl"), part, "a")
        alerts += rf.watch("run", out="store", once=True, report=False)
    assert [alert["check"] for alert in alerts] == ["broken-rule"]


@pytest.mark.long
def test_each_of_several_runs_has_its_own_leads():
    runs = {"a": faulty("formula")[0], "b": twin("formula")}
    both = audited([row | {"run_id": name} for name, rows in runs.items() for row in rows])
    assert [(lead["run_id"], lead["count"]) for lead in serious(both)] == [
        ("a", len(faulty("formula")[1]))
    ]


@pytest.mark.long
@pytest.mark.parametrize(("name", "words"), calibration.more_reports().items())
def test_a_reported_cause_is_among_the_first_three_leads(name, words):
    folder = calibration.MORE_REPORTS / name
    assert calibration.naming_lead(rf.audit(folder / "faulty"), words)
    assert calibration.alarms(rf.audit(folder / "healthy")) == {}


@pytest.mark.long
def test_a_figure_that_grows_steadily_is_not_taken_for_a_clock():
    rows = [
        row | {"gap": 0.001 * (row["step"] + 1) * (0.8 + n * 7 % 10 / 25), "clock": 60.0 * n}
        for n, row in enumerate(healthy())
    ]
    measures = audited(rows).leads["measure"].to_list()
    assert "`gap`" in measures and "`clock`" not in measures


@pytest.mark.long
def test_long_prompts_do_not_look_capped_by_the_sample():
    def lengthen(row):
        extra = int(row["group_id"].strip("g") or 0) * 5 + row["step"] * 37
        return row | {"prompt": "Some context. " * (100 + extra % 400) + row["prompt"]}

    messages = " ".join(audited(list(map(lengthen, healthy()))).leads["message"])
    assert "3,001" not in messages


@pytest.mark.long
def test_a_field_that_training_lacks_is_not_compared_with_it():
    rows = [
        row | {"score": row["reward"]} if row.get("split") == "validation" else row
        for row in healthy(validate_every=6)
    ]
    assert any("score" in row for row in rows)
    assert "`score`" not in " ".join(audited(rows).leads["message"])


def test_each_shrunken_validation_is_an_example_with_its_own_size():
    rows = healthy(validate_every=6)
    lost = {12: ["v0"], 18: ["v0", "v1"], 24: ["v0", "v1", "v2"]}
    rows = [row for row in rows if row["group_id"] not in lost.get(row["step"], [])]
    details = audited(rows, select=["broken-rule"]).evidence("broken-rule")["detail"].to_list()
    assert details == [
        f"step {step} has {32 - 4 * len(own)} rollouts" for step, own in lost.items()
    ]


@pytest.mark.long
def test_nan_is_no_outlier():
    rows = [r | {"reward": float("nan")} if n % 9 == 0 else r for n, r in enumerate(healthy())]
    assert "far above" not in " ".join(audited(rows).leads["message"])


def test_a_log_without_steps_draws_nothing_twice_in_one_step():
    rows = [
        {"group_id": f"g{n // 4}", "prompt": f"Task {n // 4 % 5}", "reward": n % 3 / 2}
        for n in range(160)
    ]
    assert "drawn twice" not in " ".join(audited(rows).leads["message"])
