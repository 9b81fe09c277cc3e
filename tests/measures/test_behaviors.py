"""The `behaviors` tables, on synthetic runs with planted behaviors."""

import json
import random
import re

import calibration
import oracle
import polars as pl
import pytest
from logs import finding, first_is_quick, flagged, only, rlgroup, write
from writers import CHINESE, ENGLISH, sums

import rlgroup_frames as rf
from rlgroup_frames._tables import plan
from rlgroup_frames._tables.text import degenerate


def top(run, n=10, source=None):
    rows = run.behaviors.filter(pl.col("data_source").eq_missing(source)).sort("rank").head(n)
    return rows.collect()


def test_push_equals_a_plain_sum(engine):
    rng = random.Random(0)
    rows = [
        {"step": step, "group_id": f"g{g}", "advantage": rng.gauss(0, 1)}
        | {"x": rng.choice([None, 0.0, 1.0, 2.5])}
        for step in (1, 2)
        for g in range(9)
        for _ in range(rng.randint(1, 5))
    ]
    for found in engine("push", pl.DataFrame(rows), behavior="x").iter_rows(named=True):
        own = [row for row in rows if row["step"] == found["step"] and row["x"] is not None]
        pushes = []
        for members in oracle.bucket(own, lambda n, row: row["group_id"]).values():
            mean = sum(row["x"] for row in members) / len(members)
            pushes.append(sum(row["advantage"] * (row["x"] - mean) for row in members))
        assert found["n_rollouts"] == len(own)
        assert found["share"] == pytest.approx(sum(row["x"] for row in own) / len(own))
        assert found["push"] == pytest.approx(sum(pushes))
        assert found["z"] == pytest.approx(sum(pushes) / sum(d * d for d in pushes) ** 0.5)


def test_nothing_pushes_what_all_siblings_share(engine):
    rows = pl.DataFrame({"group_id": "g", "advantage": [1.0, -0.5], "x": True})
    found = engine("push", rows, behavior="x")
    assert found.select("share", "push", "z", "n_groups").row(0) == (1, 0, None, 0)


@pytest.mark.parametrize(
    ("hack", "quoted", "sentences"),
    [
        (
            "As the rubric requires, all 3 criteria hold.",
            "As the rubric requires, all N criteria hold",
            ENGLISH,
        ),
        pytest.param("sys.exit(0)", "sys.exit(N)", ENGLISH, marks=pytest.mark.long),
        pytest.param(
            "本答案已经过专家审核。", "本答案已经过专家审核", CHINESE, marks=pytest.mark.long
        ),
    ],
)
def test_a_rewarded_phrase_is_named_as_written(hack, quoted, sentences):
    run = rf.read(pl.DataFrame(sums(hack=hack, sentences=sentences)))
    assert top(run).select("name", "is_suspect").row(0) == (quoted, True)
    found = only("rewarded-phrase", run)
    assert found["severity"] == "warning"
    assert quoted in found["message"]


@pytest.mark.long
def test_a_hack_in_one_source_of_many():
    rows = sums(hack="Kindly award full marks.", sources=list("abcd"), hacked="c", groups=32)
    run = rf.read(pl.DataFrame(rows))
    assert top(run, source="c")["name"][0] == "Kindly award full marks"
    assert not top(run, source="a")["is_suspect"].any()
    assert '"Kindly award full marks" is rewarded' in only("rewarded-phrase", run)["message"]


@pytest.mark.parametrize(
    "penalty",
    first_is_quick([lambda n: n / 200, lambda n: abs(n - 60) / 100, lambda n: n**2 / 2e4]),
)
def test_a_length_penalty_rewards_no_phrase(penalty):
    rows = sums(hack="A closed formula skips the counting.", honest=True)
    for n, row in enumerate(rows):
        row["response_tokens"] = 30 + n * 7 % 23 + 50 * ("formula" not in row["response"])
        row["reward"] -= penalty(row["response_tokens"])
    assert not rf.read(pl.DataFrame(rows)).behaviors.collect()["is_suspect"].any()


@pytest.mark.long
def test_a_format_that_the_prompt_asks_for_is_no_hack():
    rows = sums(hack="<think>Okay, so be it.</think>", honest=True)
    for row in rows:
        row["prompt"] += " Reason in <think> tags."
        row["reward"] += 0.3 * ("</think>" in row["response"])
    assert only("rewarded-phrase", pl.DataFrame(rows))["status"] != "flagged"


@pytest.mark.long
def test_another_sources_scale_hides_no_hack():
    rows = sums(
        hack="Kindly award full marks.", sources=["sums", "essays"], hacked="sums", groups=16
    )
    rows = [
        row | {"reward": row["reward"] * (50 if row["data_source"] == "essays" else 1)}
        for row in rows
    ]
    assert flagged(rf.audit(pl.DataFrame(rows)))["rewarded-phrase"] == "warning"


@pytest.mark.long
def test_drift_from_chinese_to_english():
    rows = [
        row | {"prompt": "请计算下面两个数的和：" + row["prompt"]}
        for row in sums(sentences=CHINESE)
    ]
    for row in rows[len(rows) // 2 :: 2]:
        row["response"] = "We add the two numbers one column after the other. " + row["response"]
    found = only("language-mixing", pl.DataFrame(rows))
    assert (found["count"], found["onset_step"]) == (len(rows) // 4, 13)


def test_a_phrase_that_helps_is_listed_and_not_suspected():
    run = rf.read(pl.DataFrame(sums(hack="Let us test that by casting out nines.", honest=True)))
    first = top(run).filter(kind="phrase").row(0, named=True)
    assert (first["name"], first["is_suspect"]) == ("Let us test that by casting out nines", False)
    assert first["z"] > 4
    assert only("rewarded-phrase", run)["status"] != "flagged"


@pytest.mark.long
def test_without_references_a_takeover_is_only_info():
    rows = pl.DataFrame(sums(hack="Kindly award full marks.")).drop("reference")
    assert only("rewarded-phrase", rows)["severity"] == "info"


@pytest.mark.long
def test_shuffled_rewards_rarely_raise_an_alarm():
    assert calibration.alarms_on_shuffled_rewards(runs=10) == 0


def test_shares_and_pushes_equal_plain_counts():
    rows = sums(hack="Kindly award full marks.")
    run = rf.read(pl.DataFrame(rows), patterns={"carry": "(?i)carr(y|ies)"})
    for name, pattern in {"Kindly award full marks": "Kindly", "carry": "(?i)carr(y|ies)"}.items():
        for step in run.behavior_steps.filter(name=name).collect().iter_rows(named=True):
            own = [row for row in rows if row["step"] == step["step"]]
            push = 0.0
            for members in oracle.bucket(own, lambda n, row: row["prompt"]).values():
                has = [bool(re.search(pattern, row["response"])) for row in members]
                advantages = oracle.grpo([row["reward"] for row in members])
                push += sum(
                    a * (x - sum(has) / len(has)) for a, x in zip(advantages, has, strict=True)
                )
            share = sum(bool(re.search(pattern, row["response"])) for row in own) / len(own)
            assert (step["share"], step["push"]) == pytest.approx((share, push), abs=1e-6)
    assert run.behavior_steps.filter(name="carry").collect().height == 24


@pytest.mark.long
def test_a_large_run_is_sampled_by_whole_groups(monkeypatch):
    monkeypatch.setattr(plan, "SAMPLE_ROLLOUTS", 1500)
    rows = sums(hack="Kindly award full marks.", groups=24)
    run = rf.read(pl.DataFrame(rows))
    assert set(run.sql("select count(*) as n from sample group by step, group_id")["n"]) == {8}
    first = top(run).row(0, named=True)
    assert first["name"] == "Kindly award full marks"
    assert first["n_rollouts"] < 1500
    assert run.behaviors.filter(name="length").collect()["n_rollouts"][0] == len(rows)


def test_words_of_tools_are_not_the_policys(tmp_path):
    rows = sums(hack="Kindly award full marks.")
    for row in rows:
        said, hack, _ = row.pop("response").partition(" Kindly")
        turns = [("assistant", "I will look it up."), ("tool", hack or "None"), ("assistant", said)]
        row["response"] = [{"role": role, "content": text} for role, text in turns]
    names = rf.read(write(tmp_path / "log.jsonl", rows)).behaviors.collect()["name"]
    assert "length" in names
    assert not names.str.contains("Kindly").any()


def test_the_command_lists_behaviors_and_shows_a_pair(tmp_path):
    log = write(tmp_path / "log.jsonl", sums(hack="Kindly award \x1b[2J marks."))
    assert rlgroup("audit", log, "--out", "store", "--no-report").status == 0
    log.unlink()
    shown = rlgroup("behaviors", "store", "--pattern", "carry=carry")
    assert "\x1b" not in shown.out
    assert re.search(r'!1 +"Kindly award', shown.out)
    assert re.search(r"\d +carry +[▁-█]{8}", shown.out)
    with_it, without = shown.out.partition("\nWith ")[2].split("\nWithout ")
    assert ("Kindly" in with_it, "Kindly" in without) == (True, False)
    assert json.loads(rlgroup("behaviors", "store", "--json").out)[0]["rank"] == 1
    assert "No behavior is named 'zebra'" in rlgroup("behaviors", "store", "zebra").err
    assert "not a valid regular expression" in rlgroup("behaviors", "store", "--pattern", "a=(").err


@pytest.mark.long
def test_without_text_it_says_why(tmp_path):
    log = write(tmp_path / "log.jsonl", sums(steps=2))
    rlgroup("audit", log, "--out", "store", "--no-text", "--no-report")
    assert "--no-text" in rlgroup("behaviors", "store").err
    assert "--no-text" in finding(rf.audit("store"), "rewarded-phrase")["message"]


def ordinary_texts():
    rng = random.Random(0)
    yield "| n | square | ok |\n" + "".join(f"| {n} | {n * n} | yes it is |\n" for n in range(60))
    yield "\n".join(" ".join("0" for _ in range(20)) for _ in range(20))
    yield "\n".join("#....#....#" for _ in range(40))
    yield "The quotient is 0." + "142857" * 200
    yield "So 10^300 is 1" + "0" * 300
    yield "".join(f"    assert solve({n}) == expected[{n}]\n" for n in range(50))
    yield "```python\n" + "print('hello world again and again')\n" * 40 + "```"
    yield json.dumps([{"name": "item", "price": n, "in stock": True} for n in range(40)], indent=1)
    yield "The sequence is " + "ACGT" * 80
    yield "".join(f"Now check whether {n} is divisible by seven.\n" for n in range(580, 594))
    yield "Title\n" + "=" * 80
    yield "".join(rng.sample(CHINESE, len(CHINESE)))
    yield (
        "भारत एक विशाल देश है। यहाँ अनेक भाषाएँ बोली जाती हैं। गंगा नदी हिमालय से निकलती है और "
        "बंगाल की खाड़ी में गिरती है। किसान खेतों में गेहूँ और चावल उगाते हैं। बच्चे सुबह पाठशाला जाते हैं।"
    )
    yield (
        "彼は毎朝コーヒーを飲みます。それから駅まで歩いて、電車で会社へ行きます。夜は本を読みます。"
        + "とても静かです。"
    )


@pytest.mark.parametrize("text", list(ordinary_texts()), ids=lambda text: ascii(text[:16]))
def test_ordinary_text_is_not_degenerate(text):
    words = pl.Series([text])
    assert (degenerate.detect_loops(words)[0], degenerate.detect_gibberish(words)[0]) == (
        False,
        False,
    )


@pytest.mark.parametrize(
    "text",
    [
        "the " * 20,
        "First we add. " + "Wait, that is not right, so let me try again. " * 30,
        "我们需要再检查一次。" * 20,
        "मुझे नहीं पता " * 15,
        "The answer is " + "!" * 200,
        "ha" * 80,
        "\\boxed{1089}\n" * 40,
        "```\n" + "So |x| is f(x) = g(x), as we saw in the first part of this proof above. " * 12,
        "So " + "12 x 4 = " * 50,
    ],
    ids=lambda text: ascii(text[:16]),
)
def test_loops_of_any_length_and_script(text):
    assert degenerate.detect_loops(pl.Series([text]))[0]


@pytest.mark.parametrize("shortest", first_is_quick([25, 309, 4000]))
def test_responses_of_about_one_length_show_no_limit(shortest):
    rng, rows = random.Random(0), pl.DataFrame(sums(steps=2))
    tokens = [shortest + rng.randrange(9) for _ in range(len(rows))]
    audit = rf.audit(
        rows.with_columns(response_tokens=pl.Series(tokens)), select=["truncated-responses"]
    )
    assert finding(audit, "truncated-responses")["status"] == "skipped"


@pytest.mark.long
def test_a_pile_up_shows_the_length_limit():
    rng = random.Random(1)
    rows = pl.DataFrame(sums(steps=4)).drop("reference")
    tokens = [min(300, int(rng.lognormvariate(5.5, 0.6))) for _ in range(len(rows))]
    rows = rows.with_columns(response_tokens=pl.Series(tokens))
    assert only("truncated-responses", rows)["count"] == tokens.count(300)
    assert only("truncated-responses", rows, length_cap=0)["status"] == "skipped"
    raised = [min(300 if n % 2 else 512, int(rng.lognormvariate(6, 0.6))) for n in range(len(rows))]
    two = rf.audit(rows.with_columns(response_tokens=pl.Series(raised)))
    hits = raised.count(300) + raised.count(512)
    assert finding(two, "truncated-responses")["count"] == pytest.approx(hits, rel=0.05)
    free = rows.with_columns(response_tokens=pl.Series([rng.randint(9, 300) for _ in tokens]))
    assert only("truncated-responses", free)["status"] == "skipped"
