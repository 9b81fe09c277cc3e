"""Final answers in both engines, against worked examples and people's labels."""

import json

import polars as pl
import pytest
from logs import finding, flagged, only
from writers import sums

import rlgroup_frames as rf

FOUND = [
    (
        "boxed",
        r"So \boxed{1} or \boxed{\frac{a}{\sqrt{b^{2}}}}.<|im_end|>",
        r"\frac{a}{\sqrt{b^{2}}}",
    ),
    ("boxed", r"\boxed{}", ""),
    ("boxed", r"It is \boxed{12", None),
    ("tags", "I will use <answer> tags.\n<answer>\n oak </answer> Bye", "oak"),
    ("hashes", "#### Step one\nAdd.\n#### 1,250\nThanks.", "1,250"),
    ("hashes", "#### Summary of it\nNothing", None),
    ("phrase", "The answer is 3.5. I hope that helps.", "3.5"),
    ("phrase", "**Answer:** Paris\nSure", "Paris"),
    ("choice", "A cat is not a dog, so I pick (C) here", "C"),
    ("choice", "B", "B"),
    ("choice", "I am not sure", None),
    ("last_number", "From 10-4 we get -6, or 1,200.50.", "1,200.50"),
    ("last_number", "It is 10-4", "4"),
    ("last_number", "It is -4", "-4"),
    ("whole", " 42 </s>", "42"),
    ("whole", "two\nlines", None),
    ("auto", r"The answer is 5, so \boxed{6}", "6"),
]
EQUAL = [
    ("1,000", "1000"), ("0.50", r"\frac{1}{2}"), (r"-\dfrac12", "-0.5"), ("$18", "18.0"),
    (r"\text{Paris}", " paris."), ("(B) Rome", "B"), ("x = 5", "5"), (r"45^\circ", "45"),
    ("10000", "10{,}000"), ("72", "Add 48 and 24.\n#### 72"), ("7", r"So it is $\boxed{7}$."),
    (r"2 \times 10^{3}", "2000"), ("007", "7"),
    ("B. Rome", "B"), ("1,00,000", "100000"), ("2**3", "2^3"),
    ("4", '["4"]'), (r"50\%", "50%"),
]  # fmt: skip
DIFFERENT = [
    ("41", "42"), ("-3", "3"), ("0.4", "1/2"), ("A", "(C)"), ("no", "Yes"), ("", "oak"),
    ("3, 4, 5", "4"), ("4 or 5", "4"), ("A or B", "A"), ("oak, elm, ash", "elm"),
    ("12345678901234567890", "12345678901234567891"), ("1000001", "1000000"),
    ("(B) or (C)", "B"), ("2 or 100", "2100"),
]  # fmt: skip
UNDECIDED = [
    ("0.33", "1/3"), ("50%", "0.5"), ("5 million", "5000000"), ("2 1/2", "21/2"), ("elm", "oak"),
    ("A. Lincoln", "A. Hamilton"), ("2**3", "23"), ("x<1 or x>3", "x<1 and x>3"),
    ("14.320", "14320"), ("345", "12, 345"), ("1988", "1988/2009"), ("x+1", "1+x"),
    ("3, 2", "2, 3"), ("0,5", "0.5"), ("4", None), ("", "None"), (r"\sqrt{4}", "2"),
]  # fmt: skip


def test_each_form_finds_its_answer(engine):
    for form in dict.fromkeys(form for form, _, _ in FOUND):
        cases = [case for case in FOUND if case[0] == form]
        found = engine(
            "answers", pl.DataFrame({"response": [case[1] for case in cases]}), form=form
        )
        assert found["answer"].to_list() == [case[2] for case in cases], form


@pytest.mark.parametrize(
    ("pairs", "verdict"), [(EQUAL, True), (DIFFERENT, False), (UNDECIDED, None)]
)
def test_a_verdict_needs_proof(engine, pairs, verdict):
    rows = pl.DataFrame(
        [(f"<answer>{a}</answer>", b, 1) for a, b in pairs],
        ["response", "reference", "a"],
        orient="row",
    )
    result = engine("answers", rows)
    assert result.columns == [*rows.columns, "answer", "matches_reference"]
    assert dict(zip(pairs, result["matches_reference"], strict=True)) == dict.fromkeys(
        pairs, verdict
    )


def labelled(corpus):
    """A row per answer that people have labeled."""
    maths = [
        (
            "hardverify",
            row["question"],
            row["ground_truth"],
            rf"So \boxed{{{row[field]}}}",
            row[field],
            label,
        )
        for row in json.loads((corpus / "labelled/hardverify-math.json").read_bytes())
        for field, label in (("fn_output", True), ("tn_output", False))
    ]
    trivia = [
        ("evouna", row["question"], row["golden_answer"], said, said, row[f"judge_{model}"])
        for row in json.loads((corpus / "labelled/evouna-nq.json").read_bytes())
        for model in ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
        if isinstance(row[f"judge_{model}"], bool)
        and isinstance(said := row[f"answer_{model}"], str)
    ]
    names = ["data_source", "prompt", "reference", "response", "said", "is_right"]
    return pl.DataFrame(maths + trivia, names, orient="row")


@pytest.mark.long
def test_peoples_labels_as_the_reward_raise_no_warning(corpus, engine):
    rows = labelled(corpus)
    judged = engine("answers", rows)
    assert len(judged.filter(data_source="hardverify", is_right=True, matches_reference=False)) <= 2
    audit = rf.audit(rows.rename({"is_right": "reward"}))
    grader = ["right-answer-rejected", "wrong-answer-rewarded", "inconsistent-reward"]
    assert {finding(audit, name)["status"] for name in grader} <= {"passed", "flagged"}
    assert {flagged(audit).get(name) for name in grader} <= {None, "info"}


@pytest.mark.long
def test_answers_that_exact_match_rejects_are_right_by_peoples_labels(corpus):
    rows = labelled(corpus).with_columns(reward=pl.col("said") == pl.col("reference"))
    lines = rf.audit(rows.drop("is_right")).evidence("right-answer-rejected")["source_line"]
    assert len(lines) > 50
    assert rows["is_right"].gather(lines - 1).mean() >= 0.97


def test_a_middle_reward_is_a_rejection_if_wrong_answers_get_it():
    rows = sums()
    denied = [row for row in rows if row["reward"]][::3]
    for row in denied:
        row["reward"] = 0.0
    for row in rows[1::10]:
        row |= {"response": "No idea.", "reward": -1.0}
    found = only("right-answer-rejected", pl.DataFrame(rows))
    assert found["count"] == sum(row["reward"] == 0 for row in denied)


def test_long_answers_that_differ_late_are_not_the_same():
    rows = [
        row | {"response": f"<answer>{'pass; ' * 60}{row['reward']}</answer>"}
        for row in sums(steps=4)
    ]
    assert only("inconsistent-reward", pl.DataFrame(rows).drop("reference"))["status"] != "flagged"
