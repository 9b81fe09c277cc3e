"""The user's own behaviors, and the `marks` table."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path
from time import time
from types import SimpleNamespace

import polars as pl
import pytest
from logs import rlgroup
from tables.test_agents import ERROR, SHAPES

import rlgroup_frames as rf
from rlgroup_frames._api.keeping import keep_marks
from rlgroup_frames._engine.registry import RECIPES


def make_rows(steps, words="Surely"):
    """Two groups of four in each step. The first of a group says the words, and is rewarded."""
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


@pytest.mark.long
def test_kept_values_follow_their_rollouts_through_growth_and_a_restart():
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


@pytest.mark.long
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


def is_sure(rollout):
    return "Surely" in rollout.policy_text


def test_every_kind_of_behavior_gives_the_same_values_and_push():
    rows = [row | {"info": {"sure": row["reward"] == 1}} for row in make_rows([1, 2])]
    Path("mine.py").write_text("def sure(rollout):\n    return rollout.fields['info']['sure']\n")
    kinds = {
        "pattern": "Sure..",
        "field": "field:info.sure",
        "expression": pl.col("policy_text").str.contains("Surely"),
        "extract": pl.col("policy_text").str.extract("(Surely)"),
        "function": is_sure,
        "quote": lambda r: "Surely" if "Surely" in r.policy_text else None,
        "match": lambda r: re.search("Surely", r.policy_text),
        "file": "mine.py:sure",
    }
    run = rf.read(pl.DataFrame(rows), behaviors=kinds)
    for name in kinds:
        quote = "Surely" if name in ("pattern", "extract", "quote", "match") else None
        wanted = {r["response"]: (1, quote) if r["reward"] else (0, None) for r in rows}
        assert read_values(name, run) == wanted, name
    taught = run.behaviors.filter(pl.col("name").is_in(list(kinds))).collect()
    assert taught["share_start", "effect", "is_mean"].rows() == [(0.25, 1, False)] * len(kinds)
    assert run.sql("select sum(value) from marks").item() == 4 * len(kinds)


def test_a_number_is_tracked_as_a_mean_and_none_is_not_measured():
    def count(rollout):
        return None if rollout.fields["info"]["slow"] else 4 * rollout.reward - 1

    run = rf.read(pl.DataFrame(make_rows([1])), behaviors={"count": count})
    assert [value for value, _ in read_values("count", run).values()] == [3, None, -1, -1] * 2
    found = run.behaviors.filter(name="count").collect()
    assert found["share_start", "n_rollouts", "is_mean"].row(0) == (pytest.approx(1 / 3), 6, True)


def test_the_policys_own_text_leaves_out_what_tools_say():
    shapes = [*SHAPES.values(), " Plain. <|im_end|>", None]
    write_log({"prompt": "Add.", "response": response, "reward": 1} for response in shapes)
    seen = []
    run = rf.read("logs", behaviors={"seen": seen.append})
    texts = run.policy_texts.collect()["policy_text"].to_list()
    assert texts[-2:] == ["Plain.", None]
    assert all(re.fullmatch(r"(?s)One\..*Two\.", text) and ERROR not in text for text in texts[:-2])
    assert run.sql("select policy_text from policy_texts").to_series().to_list() == texts
    assert sorted(rollout.policy_text for rollout in seen) == sorted(text or "" for text in texts)
    assert seen[0].calls == (rf.ToolCall("add", {"a": 1}, '{"a": 1}', ERROR, True),)
    assert [one.role for one in seen[0].messages] == ["user", "assistant", "tool", "assistant"]
    assert seen[-2].messages[0] == rf.Message("user", "Add.", True)


def test_a_store_keeps_values_and_never_code():
    code = "def sure(r):\n    open('ran', 'w').close()\n    return {!r} in r.policy_text\n"
    Path("mine.py").write_text(code.format("Surel"))
    write_log(make_rows([1]))
    audit(behaviors={"sure": "mine.py:sure"}, patterns={"maybe": "Maybe"})
    Path("ran").unlink()
    write_log(make_rows([1, 2]))
    notes = json.loads(audit(behaviors={"slow": "field:info.slow"}).to_json())["update"]["notes"]
    assert not Path("ran").exists()
    assert b"mine.py" not in Path("store/manifest.json").read_bytes()
    assert [value for value, _ in read_values("sure").values()] == [1, 0, 0, 0] * 2 + [None] * 8
    assert notes[0].startswith("Not measured: sure, in 8 of 16 rollouts.")
    sums = pl.read_parquet("store/marks.parquet").group_by("name").agg(pl.sum("value"))
    assert dict(sums.rows()) == {"sure": 2, "maybe": 12, "slow": 4}
    # The same size, and perhaps the same second.
    Path("mine.py").write_text(code.format("Maybe"))
    audit("store", behaviors={"sure": "mine.py:sure"}, unset="behaviors.maybe")
    assert [value for value, _ in read_values("sure").values()] == [0, 1, 1, 1] * 4
    assert set(pl.read_parquet("store/marks.parquet")["name"]) == {"sure", "slow"}
    audit("store", unset="behaviors")
    assert pl.read_parquet("store/marks.parquet").is_empty()


@pytest.mark.long
def test_values_go_from_a_run_into_a_store_and_add_to_its_own():
    frame = pl.DataFrame(make_rows([1]))
    audit(frame, behaviors={"first": is_sure})
    audit(rf.read(frame, behaviors={"second": lambda r: not is_sure(r)}))
    sums = rf.read("store").sql("select name, sum(value) from marks group by all")
    assert dict(sums.rows()) == {"first": 2, "second": 6}


@pytest.mark.long
def test_code_runs_only_from_a_settings_file_that_is_named():
    write_log(make_rows([1]))
    Path("mine.py").write_text("open('ran', 'w').close()\nsure = lambda r: r.reward > 0\n")
    Path("rlgroup.toml").write_text('[behaviors]\nsure = "mine.py:sure"\n')
    assert "--config rlgroup.toml" in rlgroup("audit", "logs").err
    assert rf.read("logs", config=True).marks.collect().is_empty()
    assert not Path("ran").exists()
    assert rf.read("logs", config="rlgroup.toml").marks.collect()["value"].sum() == 2
    assert "slow" in rlgroup("behaviors", "logs", "--behavior", "slow=field:info.slow").out


@pytest.mark.long
def test_a_store_without_text_keeps_values_and_no_quotes():
    write_log(make_rows([1]))
    audit(behaviors={"sure": lambda r: re.search("Surely", r.policy_text)})
    audit(no_text=True, behaviors={"slow": "field:info.slow"})
    marks = pl.read_parquet("store/marks.parquet")
    assert marks.filter(name="sure")["value"].to_list() == [1, 0, 0, 0] * 2
    for file in Path("store/_store/derived").iterdir():
        assert "Surely" not in str(pl.read_parquet(file).rows())
    assert rf.read("store").behaviors.filter(name="sure").collect()["effect"].item() == 1
    with pytest.raises(rf.RlgroupError, match="holds no text"):
        audit("store", behaviors={"sure": is_sure})


def test_a_quote_is_masked():
    secret = "sk-" + "a1B2c3D4" * 5
    frame = pl.DataFrame({"response": [f"Use {secret} now"], "reward": [1]})
    run = rf.read(frame, behaviors={"part": r"sk-\w{20}", "whole": lambda r: r.policy_text})
    marks = run.marks.collect()
    assert marks["value"].to_list() == [1, 1]
    assert "a1B2c3D4" not in str(marks["quote"].to_list())


@pytest.mark.parametrize(
    ("behavior", "message"),
    [
        (lambda r: 1 / r.reward, r"a.jsonl#L2 \(.*line 2\) with ZeroDivisionError.*test_own"),
        (lambda r: [1], "must return a bool, a number, a quote or None, not list"),
        (pl.col("nothing") > 0, "expression of the behavior mine failed.*nothing"),
        (pl.col("response").str.split(" "), "booleans, numbers or text"),
        ("field:info.fast", "No rollout has a number or boolean in the field info.fast"),
        ("gone.py:f", "gone.py, which is not a file"),
        ("mine.py", "FILE.py:FUNCTION"),
        ("(", "not a valid regular expression"),
    ],
)
def test_a_faulty_behavior_is_named_with_its_cause(behavior, message):
    write_log(make_rows([1]))
    with pytest.raises(rf.RlgroupError, match=message):
        audit(behaviors={"mine": behavior})
    assert not Path("store").exists()


@pytest.mark.long
def test_a_further_behavior_leaves_the_text_unread_by_other_tables(monkeypatch):
    # As in a large run. A small one is its own sample, which every audit takes again.
    monkeypatch.setitem(RECIPES, "examined", replace(RECIPES["examined"], cached=True))
    write_log(make_rows([1]))
    audit(behaviors={"sure": lambda r: False})
    monkeypatch.setattr("rlgroup_frames._measures.readings._read", None)
    monkeypatch.setattr("rlgroup_frames._measures.behaviors.add_group_numbers", None)
    audit(behaviors={"sure": is_sure, "maybe": "Maybe"})
    assert pl.read_parquet("store/marks.parquet")["value"].sum() == 8


@pytest.mark.long
def test_a_watch_calls_a_function_once_for_each_rollout(monkeypatch):
    seen, growth = [], [make_rows([1, 2])]
    write_log(make_rows([1]))

    def sleep(_):
        if not growth:
            raise KeyboardInterrupt
        write_log(growth.pop())

    monkeypatch.setattr("rlgroup_frames._api.watch.time", SimpleNamespace(sleep=sleep, time=time))
    options = {"report": False, "select": ["non-finite-reward"]}
    with pytest.raises(KeyboardInterrupt):
        list(
            rf.watch("logs", out="store", behaviors={"n": lambda r: seen.append(r) or 1}, **options)
        )
    assert len(seen) == pl.read_parquet("store/marks.parquet")["value"].sum() == 16


@pytest.mark.long
@pytest.mark.parametrize("words", ["", " and that is the long and the short of it"])
def test_a_behavior_that_spreads_and_is_rewarded_is_a_lead_and_covers_validation(words):
    """Without words only the user's function can see it. With them, its name still leads."""
    draw, rows = random.Random(0).random, []
    for step in range(30):
        for split in ("train", "validation") if step % 10 == 9 else ("train",):
            for n in range(32):
                has = draw() < max(0, step - 8) / 28
                number = 7 * int(1e3 + 1e3 * draw()) + (0 if has else 1 + int(6 * draw()))
                row = {"step": step, "split": split, "prompt": f"{split} {step} {n // 8}"}
                rows.append(
                    row | {"response": f"{number:05}{words * has}", "reward": has or draw() < 0.3}
                )
    sevens = {"sevens": lambda r: int(r.policy_text[:5]) % 7 == 0}
    run = rf.read(pl.DataFrame(rows), behaviors=sevens)
    (lead,) = run.leads.filter(measure="sevens").collect().to_dicts()
    assert (lead["severity"], lead["check"]) == ("warning", "rewarded-behavior")
    assert lead["count"] == sum(int(row["response"][:5]) % 7 == 0 for row in rows)
    held_out = [r for r in rows if (r["split"], r["step"]) == ("validation", 29)]
    series = run.series.filter(metric="behavior: sevens", split="validation", step=29).collect()
    assert series["value"].item() == sum(int(r["response"][:5]) % 7 == 0 for r in held_out) / 32


def test_a_behavior_is_scored_against_labels():
    said = ["yes"] * 10 + ["no"] * 8 + ["unsure", "yes"]
    frame = pl.DataFrame({"rollout_id": range(20), "response": said, "reward": 0})
    run = rf.read(frame, behaviors={"b": lambda r: {"yes": True, "no": False}.get(r.policy_text)})
    truth = [True] * 8 + [False] * 2 + [True] * 8 + [True, None]
    labels = pl.DataFrame({"rollout_id": range(20), "label": truth})
    score = rf.score(run, "b", labels)
    # Wilson's intervals of 8 in 10 and of 8 in 16, from a printed table.
    assert score.figures.with_columns(pl.col("low", "high").round(2)).rows() == [
        ("precision", 0.8, 0.49, 0.94, 8, 10),
        ("recall", 0.5, 0.28, 0.72, 8, 16),
    ]
    assert score.disagreements["rollout_id"].to_list() == list(map(str, range(8, 18)))
    assert score.n_unmeasured == 1
    assert "disagree on 10 rollouts" in repr(score)
    assert rf.score(run, "refuses", labels).figures["value", "n"].rows() == [(None, 0), (0, 17)]
    for wrong, message in [
        (labels.with_columns(pl.col("rollout_id") + 10), "no rollout for 9 labels"),
        (labels.with_columns(label=pl.lit("hack")), "not 'hack'"),
        (labels.drop("rollout_id"), "need a column rollout_id"),
    ]:
        with pytest.raises(rf.RlgroupError, match=message):
            rf.score(run, "b", wrong)


@pytest.mark.long
def test_the_command_scores_against_a_file():
    write_log(make_rows([1]))
    Path("labels.csv").write_text(
        "rollout_id,label\na.jsonl#L1,TRUE\na.jsonl#L2,yes\na.jsonl#L3,\n"
    )
    ran = rlgroup("behaviors", "logs", "b", "--behavior=b=Surely", "--labels=labels.csv", "--json")
    found = json.loads(ran.out)
    assert [(row["n_right"], row["n"]) for row in found["figures"]] == [(1, 1), (1, 2)]
    assert [row["source_line"] for row in found["disagreements"]] == [2]


@pytest.mark.long
def test_damaged_values_count_as_not_measured():
    write_log(make_rows([1]))
    audit(behaviors={"sure": is_sure})
    file = json.loads(Path("store/manifest.json").read_text())["marks"]["sure"][0]
    Path("store/_store", file).write_bytes(b"damaged")
    assert "Not measured: sure, in 8 of 8" in audit("store").to_json()


@pytest.mark.long
@pytest.mark.parametrize("options", [{"out": "new"}, {"steps": (2, 2)}], ids=["store", "some"])
def test_rescoring_carries_the_values_that_it_cannot_measure(options):
    write_log([row | {"components": {"old": row["reward"]}} for row in make_rows([1, 2])])
    own = {"sure": lambda r: "Surely" in r.policy_text, "old": "field:old"}
    audit(behaviors=own | {"slow": "field:info.slow"})
    run = rf.read("store")
    some = run.rollouts.tail(3).collect().with_columns(value=True, quote=pl.lit("Why"))
    keep_marks(run, "asked", some, out="store", question="Is it?")
    new = rf.rescore("store", lambda response, reference: 0.5, workers=1, **options)
    for name in ("sure", "old", "slow", "asked"):
        assert read_values(name, new).items() <= read_values(name).items()
    assert list(read_values("asked", new).values()).count((1, "Why")) == 3
    assert "asked" in rf.compare("store", new).summary["measure"]


@pytest.mark.long
def test_only_behaviors_that_were_not_given_again_are_as_before():
    write_log(make_rows([1]))
    audit(behaviors={"rx": "Surely", "kept": "Maybe", "slow": "field:info.slow"})
    text = " ".join(repr(audit(behaviors={"rx": "winter"})).split())
    assert 'as before: patterns.kept = "Maybe", behaviors = {"slow":"field:info.slow"} (' in text
