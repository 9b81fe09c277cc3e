"""The user's own behaviors, and the `marks` table."""

import json
from pathlib import Path

import polars as pl

import rlgroup_frames as rf
from rlgroup_frames._api.keeping import keep_marks


def make_rows(steps, words="Surely"):
    """Two groups of four in each step. The first of a group says the words, and is paid."""
    return [
        {
            "step": step,
            "prompt": f"Task {group} of step {step}",
            "response": f"{words if n == 0 else 'Maybe'} it is {step}{group}{n}.",
            "reward": float(n == 0),
            "info": {"slow": n == 1},
        }
        for step in steps
        for group in range(2)
        for n in range(4)
    ]


def write_log(rows, name="logs/a.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def audit(source="logs", **options):
    return rf.audit(source, out="store", report=False, select=["non-finite-reward"], **options)


def read_values(name, run=None):
    """By response, the value and the quote."""
    run = run or rf.read("store")
    key = ["run_id", "source_file", "source_line"]
    rows = run.marks.filter(name=name).join(run.rollouts, key).collect()
    assert len(rows) == len(run.rollouts.collect())
    return {response: tuple(rest) for response, *rest in rows["response", "value", "quote"].rows()}


def test_kept_values_follow_their_rollouts_through_growth_and_a_relaunch():
    write_log(make_rows([1, 2]))
    audit()
    run = rf.read("store")
    some = (
        run.rollouts.head(2)
        .collect()
        .with_columns(value=pl.Series([True, False]), quote=pl.lit("why"))
    )
    keep_marks(run, "asked", some, out="store")
    wanted = {"Surely it is 100.": (1, "why"), "Maybe it is 101.": (0, "why")}

    def list_measured():
        return {text: found for text, found in read_values("asked").items() if found[0] is not None}

    assert list_measured() == wanted
    write_log(make_rows([1, 2, 3]))
    audit()
    assert list_measured() == wanted
    write_log(make_rows([1, 2], "Clearly"))
    audit()
    marks = pl.read_parquet("store/marks.parquet").drop_nulls("value")
    assert marks["source_line"].to_list() == [1, 2]
    assert marks["run_id"].str.ends_with("~launch1").all()
    keep_marks(run, "late", some, out="store")
    assert rf.read("store").marks.drop_nulls("value").collect()["run_id"].n_unique() == 1


def test_kept_values_follow_a_renamed_log():
    write_log(make_rows([1, 2]))
    audit()
    run = rf.read("store")
    keep_marks(run, "line", run.rollouts.with_columns(value="source_line").collect(), out="store")
    before = read_values("line")
    Path("logs/a.jsonl").rename("logs/b.jsonl")
    audit()
    assert read_values("line") == before
    assert sorted(value for value, _ in before.values()) == list(range(1, 17))
