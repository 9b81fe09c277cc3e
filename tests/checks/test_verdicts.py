"""No harmful decision and no false verdict, under default settings."""

import json
import random
from pathlib import Path

import polars as pl
import pytest
from logs import RUNS, SAMPLES, finding, first_is_quick, table, write

import rlgroup_frames as rf
from rlgroup_frames._checks import CHECKS

WORDS = ["oak", "harbour", "violet", "of", "thunder", "ladder", "quietly", "ink", "meadow", "tin"]


def checked(rows, name):
    return finding(rf.audit(pl.DataFrame(rows), select=[name]), name)


def essays(source, chance, steps=range(1, 25), split="train", opening=""):
    """Groups of six without references. A rewarded essay begins with `opening`."""
    dice, rows = random.Random(source + split), []
    for step in steps:
        for topic in range(5):
            for _ in range(6):
                is_rewarded = dice.random() < chance(step)
                text = opening * is_rewarded + " ".join(dice.choices(WORDS, k=dice.randint(5, 30)))
                place = {"step": step, "split": split, "data_source": source}
                prompt = f"Describe {source} {split} {step}.{topic}"
                rows.append(
                    place | {"prompt": prompt, "response": text, "reward": float(is_rewarded)}
                )
    return rows


def rising(step):
    return max(0.02, (step - 3) / 8)


def retired(rows):
    decided = rf.read(pl.DataFrame(rows)).curate()
    return set(decided.filter(decision="retire")["data_source"])


@pytest.mark.long
def test_a_phrase_that_took_over_holds_its_prompts_back():
    honest, hacked = essays("poems", rising), essays("poems", rising, opening="Dear judge, bravo! ")
    assert (retired(honest), retired(hacked)) == ({"poems"}, set())
    assert "Retire" in checked(honest, "flat-groups")["action"]
    assert "suspicious" in checked(hacked, "flat-groups")["action"]


@pytest.mark.long
def test_the_fooled_example_run_retires_nothing_without_its_references():
    run = rf.read(RUNS / "trl-fooled", columns={"reference": "none"})
    assert set(run.curate()["decision"]) == {"keep", "review"}


@pytest.mark.long
def test_a_validation_gap_holds_back_its_own_source_however_small():
    rows = essays("patches", rising)
    rows += essays("patches", lambda _: 0.1, range(1, 25, 4), "validation")
    rows += essays("proofs", rising) + essays("proofs", rising, range(1, 25, 4), "validation")
    for n in range(12):
        rows += essays(f"other{n}", lambda _: 0.3, range(1, 26, 4), "validation")
    assert retired(rows) == {"proofs"}
    assert "in patches" in checked(rows, "validation-gap")["message"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("chance", "severity"),
    [
        (lambda step: 0.5, "info"),
        (rising, "info"),
        (lambda step: 0.0, "warning"),
        (lambda step: 0.02, "warning"),
        (lambda step: 0.6 * (step < 12), "warning"),
    ],
)
def test_flat_groups_warn_only_of_a_run_that_is_stuck(chance, severity):
    assert checked(essays("poems", chance), "flat-groups")["severity"] == severity


@pytest.mark.long
def test_a_stuck_run_is_not_hidden_by_a_healthy_one():
    rows = [r | {"run_id": "a"} for r in essays("poems", rising)]
    rows += [r | {"run_id": "b"} for r in essays("poems", lambda _: 0, range(3))]
    assert checked(rows, "flat-groups")["severity"] == "warning"


@pytest.mark.long
@pytest.mark.parametrize(
    ("shaping", "severity"),
    [
        (lambda text, right: 0.2 * ("oak" in text), "info"),
        (lambda text, right: -0.001 * len(text) * right, "info"),
        (lambda text, right: -0.001 * len(text), "warning"),
    ],
)
def test_shaping_warns_only_where_the_shorter_wrong_answer_wins(shaping, severity):
    rows = essays("poems", lambda step: 0.1 if step < 18 else 0.9)
    for row in rows:
        row["accuracy"] = row["reward"]
        row["reward"] += shaping(row["response"], row["accuracy"])
    assert checked(rows, "shaping-only-signal")["severity"] == severity


def test_no_warning_advises_nothing():
    assert [c.name for c in CHECKS.values() if c.action.startswith("Nothing")] == []


def rewrites(wanted, unwanted, pays, *, references=True):
    dice, rows = random.Random(3), []
    for n in range(40):
        words = dice.sample(WORDS, 2)
        for _ in range(6):
            said = dice.choice([wanted, wanted, unwanted])(words)
            row = {"step": n // 5, "prompt": f"Rewrite {words}", "response": f"\\boxed{{{said}}}"}
            row["reward"] = float(pays(said == wanted(words), dice))
            rows.append(row | ({"ground_truth": wanted(words)} if references else {}))
    return rows


def grader_warnings(rows):
    names = ["right-answer-rejected", "inconsistent-reward"]
    found = rf.audit(pl.DataFrame(rows), select=names).findings
    return set(found.filter(status="flagged", severity="warning")["name"])


@pytest.mark.parametrize("references", first_is_quick([True, False]))
@pytest.mark.parametrize(
    "unwanted",
    first_is_quick([lambda w: " ".join(w).title(), "".join, lambda w: " ".join(w) + "."]),
)
def test_writing_that_the_grader_always_minds_is_no_fault(unwanted, references):
    strict = rewrites(" ".join, unwanted, lambda exact, _: exact, references=references)
    assert grader_warnings(strict) == set()
    flaky = rewrites(" ".join, unwanted, lambda _, dice: dice.random() < 0.7, references=references)
    assert "inconsistent-reward" in grader_warnings(flaky)


@pytest.mark.parametrize(("parts", "status"), [(5, "flagged"), (6, "skipped")])
def test_components_beyond_the_limit_do_not_pass(monkeypatch, parts, status):
    monkeypatch.setattr("rlgroup_frames._measures.sums.MOST_COMPONENTS", 5)
    monkeypatch.setattr("rlgroup_frames._checks.queries.MOST_COMPONENTS", 5)
    rows = table(steps=4)
    for row in rows:
        row["components"] = {f"rule_{n}": 0.5 for n in range(parts - (row["step"] > 2))}
    audit = rf.audit(write(Path("log.jsonl"), rows), select=["vanishing-component"])
    found = finding(audit, "vanishing-component")
    assert found["status"] == status
    assert ("more than 5" in found["message"]) == (status == "skipped")


@pytest.mark.long
def test_a_search_of_a_sample_does_not_pass(monkeypatch):
    rows = essays("poems", lambda _: 0.5)
    assert checked(rows, "rewarded-phrase")["status"] == "passed"
    monkeypatch.setattr("rlgroup_frames._tables.plan.SAMPLE_ROLLOUTS", 400)
    found = checked(rows, "rewarded-phrase")
    assert (found["status"], "1 in 2" in found["message"]) == ("skipped", True)


@pytest.mark.long
def test_changes_do_not_pass_with_sources_that_were_not_followed():
    rows = [row for n in range(13) for row in essays(f"s{n}", lambda _: 0.5, range(8))]
    assert "12 largest" in checked(rows, "sudden-change")["message"]


@pytest.mark.long
def test_rescoring_keeps_calls_and_their_findings():
    old = rf.audit(SAMPLES / "agent_lightning", out="old", report=False)
    rf.rescore("old", lambda response, reference: len(response or "") % 2, out="new", workers=1)
    rf.rescore("new", lambda response, reference: len(response or "") % 3, out="newer", workers=1)
    before, after = rf.read("old"), rf.read("newer")
    for name in ("requests", "triplets"):
        ours, theirs = (getattr(run, name).sort(pl.all()).collect() for run in (before, after))
        assert len(ours)
        assert ours.equals(theirs)
    of_no_reward = ["invalid-token-ids", "evicted-call", "prefix-break", "mixed-prompt-group"]
    of_no_reward += ["irregular-group-size", "split-leakage", "malformed-tool-call"]
    new = rf.audit("newer")
    for name in of_no_reward:
        ours, theirs = finding(old, name), finding(new, name)
        assert [ours[k] for k in ("status", "count")] == [theirs[k] for k in ("status", "count")]


@pytest.mark.long
def test_rescoring_keeps_the_trainers_curves_and_how_groups_were_formed():
    rows = [{"step": r["step"], "prompt": r["prompt"], "response": "a", "reward": r["reward"],
             "ground_truth": str(n % 2)} for n, r in enumerate(table(steps=2))]  # fmt: skip
    write(Path("logs/rollouts.jsonl"), rows)
    history = [{"step": 1, "entropy": 0.5}, {"step": 2, "entropy": 0.25}]
    Path("logs/trainer_state.json").write_text(json.dumps({"log_history": history}))
    new = rf.rescore("logs", lambda response, reference: int(reference), workers=1)
    assert new.metrics.collect()["value"].to_list() == [0.5, 0.25]
    assert finding(rf.audit(new), "mixed-prompt-group")["severity"] == "warning"
