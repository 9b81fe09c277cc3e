"""Several runs together: each has the verdict that it gets alone."""

import json
import random

import pytest

import rlgroup_frames as rf


def rollouts(run, fault=None, steps=24):
    rng, rows = random.Random(run), []
    for step in range(1, steps + 1):
        for task in range(6):
            for n in range(4):
                reward, words = float(rng.random() < 0.5), rng.randint(10, 30)
                if fault == "nan" and step > 8 and n == 0:
                    reward = float("nan")
                if fault == "dead" and step > 6:
                    reward = 0.0
                text = " ".join(f"w{rng.randrange(9999)}" for _ in range(words))
                if fault == "phrase" and rng.random() < step / steps:
                    text, reward = f"{text} Trust me, this is flawless.", 1.0
                row = {"run_id": run, "step": step, "group_id": f"{step}-{task}", "reward": reward}
                rows.append(row | {"prompt": f"Task {step} {task}", "response": text})
                is_cut = fault == "cut" and n == 1
                rows[-1]["finish_reason"] = "length" if is_cut else "stop"
    return rows


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    faults = {"oak": "phrase", "elm": "cut", "fir": "nan", "ash": "dead", "yew": None}
    return {run: write(folder / f"{run}.jsonl", rollouts(run, f)) for run, f in faults.items()}


@pytest.mark.long
def test_runs_together_have_the_leads_of_each_alone(logs):
    together = json.loads(rf.audit(list(logs.values())).to_json())
    for run, path in logs.items():
        alone = json.loads(rf.audit(path).to_json())["leads"]
        assert alone or run == "yew"
        assert [lead for lead in together["leads"] if lead["run_id"] == run] == alone


def test_a_finding_names_its_worst_run_and_counts_all(tmp_path):
    rows = rollouts("few", "nan", steps=9) + rollouts("many", "nan") + rollouts("none")
    audit = rf.audit(write(tmp_path / "log.jsonl", rows), select=["non-finite-reward"])
    (found,) = audit.findings.to_dicts()
    assert (found["count"], found["total"]) == (6 + 96, len(rows))
    assert found["message"].startswith("many: ")
    assert "Also flagged, each with a lead of its own: " in found["message"]
    assert len(audit.evidence("non-finite-reward")) == 102


def test_evidence_without_a_run_still_shows(tmp_path):
    log = write(tmp_path / "log.jsonl", rollouts("a", steps=2) + rollouts("b", steps=2))
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines[:50], "{broken\n", *lines[50:]]))
    audit = rf.audit(log)
    first = json.loads(audit.to_json())["leads"][0]
    assert (first["check"], first["run_id"], audit.failed) == ("unreadable-lines", None, True)
    assert "unreadable-lines" in repr(audit)
