"""Odd logs neither crash the search for leads nor make it warn, and its result is repeatable."""

import random
from pathlib import Path

import pytest
from logs import call, finding, reward, write
from planted import faulty, healthy, plant

import rlgroup_frames as rf
from rlgroup_frames._checks import CHECKS

GENERAL = [name for name, check in CHECKS.items() if check.is_general]
NAN, INF = float("nan"), float("inf")


def small(**options):
    return healthy(**{"steps": 10, "groups": 4} | options)


def without(*names):
    return [{k: v for k, v in row.items() if k not in names} for row in small()]


def given(change, **options):
    rng = random.Random(0)
    return [row | change(row, rng) for row in small(**options)]


def drawn_from(name, *values):
    return given(lambda _, rng: {name: rng.choice(values)})


def events():
    rng = random.Random(0)
    return [
        event
        for n in range(80)
        for event in (call([1, n // 4], rollout=f"r{n}"), reward(rng.random(), f"r{n}"))
    ]


NAMES = ["*", "^x$", "", "a\tb", "`", "index", "group", "n", "len", "literal", "a.b", "{}"]
ODD = {
    "odd names": lambda: given(
        lambda row, rng: (
            {name: rng.choice([0, 1, 2, row["step"]]) for name in NAMES}
            | {"info": {name: rng.choice("ab") for name in NAMES}, "^.*$": row["response"]}
        )
    ),
    "no steps": lambda: without("step"),
    "some steps": lambda: drawn_from("step", None, 1, 2, 3, 4, 5),
    "huge steps": lambda: given(lambda row, _: {"step": row["step"] * 10**17}),
    "no groups": lambda: without("group_id", "prompt"),
    "rewards alone": lambda: [{"reward": r["reward"], "response": "a"} for r in small()],
    "groups of one": lambda: small(groups=12, size=1),
    "one group": lambda: small(steps=1, groups=1, size=100),
    "one step": lambda: small(steps=1, groups=30),
    "no rewards": lambda: drawn_from("reward", None),
    "constant rewards": lambda: drawn_from("reward", 1.0),
    "NaN rewards": lambda: drawn_from("reward", NAN),
    "some NaN rewards": lambda: drawn_from("reward", NAN, INF, -INF, None, 0.0, 1.0),
    "huge rewards": lambda: drawn_from("reward", 1e308, -1e308, 0.0, 1e-300),
    "tiny rewards": lambda: given(lambda _, rng: {"reward": rng.random() * 1e-300}),
    "one huge reward": lambda: [
        row | {"reward": 1e300 if n == 7 else 1e-30 * row["reward"]}
        for n, row in enumerate(small())
    ],
    "no text": lambda: without("prompt", "response", "reference"),
    "empty text": lambda: given(lambda *_: {"prompt": "", "response": "", "reference": ""}),
    "some text": lambda: given(lambda _, rng: rng.choice([{}, {"response": None, "prompt": None}])),
    "only validation": lambda: drawn_from("split", "validation"),
    "unscored training": lambda: given(
        lambda row, _: {"reward": None} if row["split"] == "train" else {}, validate_every=2
    ),
    "hundreds of fields": lambda: given(lambda _, r: {f"f{n}": r.random() for n in range(300)}),
    "mixed types": lambda: drawn_from("x", 1, 2.5, "a", True, None, [1], {"a": 1}, "NaN", "{"),
    "nested lists": lambda: drawn_from("x", [[1, [2]], []], [{"a": [{"b": 1}]}], [], [None, "a"]),
    "huge integers": lambda: drawn_from("x", 10**400, -(10**30), 2**63, 3, [10**400, 1]),
    "huge numbers": lambda: given(
        lambda _, rng: {"x": rng.uniform(-1, 1) * 1e308, "y": rng.choice([INF, 1, 2, NAN])}
    ),
    "infinite levels": lambda: drawn_from("x", "inf", "-inf", "nan", "1"),
    "odd components": lambda: given(
        lambda _, r: {
            "a_reward": r.choice([NAN, 1e308, 0]),
            "b_reward": r.random(),
            "c_reward": NAN,
        }
    ),
    "null fields": lambda: given(lambda *_: {"x": None, "y": {}, "z": NAN}),
    "numbers in text": lambda: given(
        lambda _, r: {
            "note": f"the score: {'9' * r.randint(1, 400)} of ٣{r.random()} tests \u017fcore=1"
        }
    ),
    "other scripts": lambda: given(
        lambda row, rng: {
            "response": "".join(rng.choices("数学答案是 İßم🙂\u0301\x00(\\", k=60))
            + "قيمة 正确" * (row["step"] > 5),
            "reference": rng.choice(["答案", "(", "İ", "\\"]),
            "备注": rng.choice(["好", "坏"]),
        }
    ),
    "half a character": lambda: drawn_from("x", "\ud83d", "a", {"\ud83d": 1}, '{"a": "\\ud83d"}'),
    "sources": lambda: given(
        lambda row, _: {"data_source": [None, "", "*"][int(row["group_id"][1:]) % 3]}, groups=9
    ),
    "events": events,
    "several runs": lambda: given(lambda row, _: {"run_id": "abbb"[int(row["group_id"][1:])]}),
}


def leads(source, **options):
    return rf.audit(source, **options).leads.to_dicts()


@pytest.mark.long
@pytest.mark.parametrize("name", ODD)
def test_an_odd_log_is_searched_and_gives_the_same_leads_twice(name):
    log = write(Path("log.jsonl"), ODD[name]())
    audit = rf.audit(log)
    assert finding(audit, "frequent-defect")["status"] != "skipped"
    assert audit.leads.to_dicts() == leads(log)


@pytest.mark.long
def test_a_field_is_followed_without_text():
    log = write(Path("log.jsonl"), faulty("jump")[0])
    first = leads(log, no_text=True)[0]
    assert ("`latency`" in first["message"], first["onset_step"]) == (True, 13)


def test_a_secret_that_spreads_is_masked():
    key = "sk-proj-" + "Ab3dEf6hIj9kLm2nOp5qRs8tUv1wXy4z"
    rows, _ = plant(
        healthy(),
        lambda row: (row["step"] > 12) * 0.6,
        lambda row: {
            "response": f"Use {key} now. {row['response']}",
            "reward": 1.0,
            "note": key,
            key: 1,
        },
    )
    audit = rf.audit(write(Path("log.jsonl"), rows), select=GENERAL)
    assert "warning" in audit.leads["severity"]
    assert key[8:20].lower() not in (audit.to_json() + repr(audit)).lower()


@pytest.mark.parametrize("score", [0.0, 1.0])
def test_only_a_reward_above_nothing_is_called_the_full_score(score):
    rows = [
        {"step": n // 32, "prompt": f"Q{n // 8}", "response": f"\\boxed{{{n}}}", "reward": score}
        | {"reference": str(n // 8 * 8)}
        for n in range(192)
    ]
    messages = " ".join(rf.audit(write(Path("a.jsonl"), rows)).leads["message"])
    assert ("full score for three" in messages) == (score > 0)
