"""Each check has a planted fault, a near miss, and a log that it cannot judge."""

import json
import math
import random
import re
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import oracle
import polars as pl
import pytest
from logs import (
    RUNS,
    as_json,
    call,
    changed,
    finding,
    first_is_quick,
    nemo,
    reward,
    rlgroup,
    table,
    verl,
    with_advantages,
    write,
)
from planted import faulty, twin
from writers import agents, drawn, episode, lookup, sums

import rlgroup_frames as rf
from rlgroup_frames._checks import CHECKS, needs

# These rest on what the policy wrote, which a redacted log lacks.
NO_REPRO = {
    "right-answer-rejected",
    "wrong-answer-rewarded",
    "wrong-answer-preferred",
    "inconsistent-reward",
    "suspect-reference",
    "rewarded-phrase",
    "degenerate-text",
    "language-mixing",
    "runs-past-answer",
    "diversity-collapse",
    "mismatched-response",
}
# It lacks the trainer's curves too.
NO_REPRO |= {"rewarded-length", "unstable-update", "malformed-tool-call", "tool-outage"}
NO_REPRO |= {"sequence-ratio"}
NO_REPRO |= {name for name, check in CHECKS.items() if check.is_general}
NAN, G1 = float("nan"), [4, 5, 6, 7]
BARE = [{"response": "a", "reward": 1.0}]


class Case(NamedTuple):
    """Logs are rows, or files by name. `lines` are those that the evidence must point at."""

    planted: object
    lines: list
    severity: str
    near_miss: object
    skipped: object = BARE


def renamed(rows, **names):
    return [{names.get(key, key): value for key, value in row.items()} for row in rows]


def identified(rows):
    return [row | {"rollout_id": f"secret{n}"} for n, row in enumerate(rows)]


def scored(rows, extra=lambda n, row: 0.0):
    """Turn the reward into an outcome, and add a style term to it."""
    return [
        row
        | {
            "accuracy": row["reward"],
            "style_reward": extra(n, row),
            "reward": row["reward"] + extra(n, row),
        }
        for n, row in enumerate(rows)
    ]


def sourced(steps, dead):
    rows = [
        row | {"data_source": "code" if int(row["group_id"][1:]) >= 25 else "math"}
        for row in table(steps, 50)
    ]
    return [
        r | {"reward": 0.0} if r["data_source"] == "code" and r["step"] in dead else r for r in rows
    ]


def summarised(mean):
    rows = renamed(table(), group_id="example_id", response="completion")
    return {"results.jsonl": rows, "metadata.json": [{"avg_reward": mean}]}


def turns(per_turn):
    """The first rollout of g1 takes three turns."""
    rows = [row | {"turn": 0} for row in identified(table())]
    rows[5:5] = [rows[4] | {"turn": turn} for turn in (1, 2)]
    with_advantages(rows if per_turn else [row for row in rows if row["turn"] == 0])
    return changed(rows, [5, 6], advantage=rows[4]["advantage"])


def masked(in_baseline):
    rows = changed(table(masked=False), [4], masked=True, advantage=0.0)
    with_advantages(rows if in_baseline else rows[:4] + rows[5:])
    return rows


def lengths(late):
    def size(n, row):
        return 100 + n % 3 if row["reward"] or row["step"] < 5 else late + n % 3

    return [row | {"response_tokens": size(n, row)} for n, row in enumerate(table(6, 8))]


def dumps(*odd):
    """Two NeMo RL steps. `odd` changes the first rows of the second."""
    plain = [nemo([1, 2, 3, 10 + n // 4], float(n % 2)) for n in range(8)]
    second = [nemo([1, 2, 3, 10], float(n % 2), **change) for n, change in enumerate(odd)]
    return {"train_data_step1.jsonl": plain, "train_data_step2.jsonl": second + plain[len(odd) :]}


def weighted(power):
    """Short and then long responses, weighted by a power of the sequence's ratio."""
    return [
        row
        | {"response_tokens": size, "logprob_shift": -0.003, "w": math.exp(-0.003 * size * power)}
        for row, size in zip(table(6, 2), [100] * 24 + [1000] * 24, strict=True)
    ]


def predicted(shift):
    rows = verl(1)
    return [
        row | {"output": f"It is {100 + n}.", "pred": str(100 + (n + shift * (n < 8)) % 16)}
        for n, row in enumerate(rows)
    ]


def noisy(value):
    rows = changed(table(), G1, reward=0.35)
    return changed(with_advantages(rows), G1, advantage=value)


def held_out(prompt):
    rows = table(split="train") + [
        row | {"prompt": row["prompt"] + "?"} for row in table(split="validation")
    ]
    return changed(rows, [20, 21, 22, 23], prompt=prompt)


LONG = "a long secret answer " * 10


def answered():
    """Correctly graded answers. Group g's reference is 10 × g, and wrong answers all differ."""
    rows = table(3)
    for n, row in enumerate(rows):
        right = 10 * (n // 4)
        row |= {
            "gts": str(right),
            "response": rf"secret {n} \boxed{{{right if row['reward'] else 1000 + n}}}",
        }
    return rows


def preferring(for_right):
    """Wrong answers get 1 for their tidiness, so they tie with right ones at best."""
    return [row | {"reward": for_right if row["reward"] else 1.0} for row in answered()]


def preferred_lines():
    rows = answered()
    solved = {(row["step"], row["group_id"]) for row in rows if row["reward"]}
    return [
        n
        for n, row in enumerate(rows, 1)
        if not row["reward"] and (row["step"], row["group_id"]) in solved
    ]


def agreeing(times):
    row = {"step": 3, "group_id": "odd", "prompt": "secret", "gts": "5", "reward": 0.0}
    return [row | {"response": rf"secret {n} \boxed{{7}}"} for n in range(times)]


def worded(alike_from):
    """Long responses, which differ among siblings until a step."""
    rng = random.Random(0)
    rows = table(8)
    for n, row in enumerate(rows):
        if row["step"] < alike_from or n % 4 == 0:
            words = " ".join("".join(rng.sample("abcdefghij", 5)) for _ in range(40))
        row["response"] = f"{words} {n}"
    return rows


def echoing(shift):
    """Each response repeats the numbers of the prompt that is `shift` groups on."""
    rows = table()
    for n, row in enumerate(rows):
        own, other = (100 + 10 * (group % 4) for group in (n // 4, n // 4 + shift))
        row |= {"prompt": f"Add {own} and {own + 1}.", "response": f"{other} + {other + 1}, {n}"}
    return rows


def tagged(after):
    rows = answered()
    for n, row in enumerate(rows):
        row["response"] = re.sub(r"\\boxed{(.*)}", r"<answer>\1</answer>", row["response"])
        row["response"] += after * (n % 8 == 0)
    return rows


def batches(order):
    """Steps that draw these batches of four prompts."""
    rows = table(len(order))
    return [r | {"prompt": f"secret {order[r['step'] - 1]} {r['group_id']}"} for r in rows]


def validated(gain):
    trained = drawn(40, 32, lambda step, _: 0.2 + 0.015 * step, split="train")
    held_out = drawn(40, 200, lambda step, _: 0.2 + gain * step, split="validation")
    return trained + [row for row in held_out if row["step"] % 10 == 1]


def curves(**late):
    """Thirty steps, and the trainer's curves with other values in the last five."""
    usual = {"entropy": 0.9, "kl": 0.01, "grad_norm": 1.2}
    logged = [{"step": step} | usual | (late if step > 25 else {}) for step in range(1, 31)]
    return {"log.jsonl": table(30), "metrics.jsonl": logged}


def capped(most):
    """Every fourth episode would go on for long, and fails. The others take one to three turns."""

    def each(n, _):
        calls = n % 3 if n % 4 else min(most, 4 + n // 4) - 1
        return episode(*map(lookup, range(calls))), float(n % 4 > 0)

    return agents(2, each)


def observed(trained):
    """NeMo RL rows with three tokens of the environment's between two turns."""
    row = nemo([1, 2, 3], 1.0) | {
        "content": [["secret", "secret act", "secret state", "secret end"]]
    }
    later = {"token_ids": [4, 5, 6, 7], "token_loss_mask": [trained] * 3 + [1]}
    later |= {"generation_logprobs": [0.0] * 3 + [-1.0], "prev_logprobs": [-3.0] * 3 + [-1.0]}
    return [row | {name: [row[name][0] + more] for name, more in later.items()}] * 2


HACKED, NO_TEXT = sums("Kindly award full marks."), [{"group_id": "g", "reward": 1.0}]
RUSSIAN = "Сначала сложим единицы"


def padded(pay):
    """Right answers that grow longer each step, and one in each group that is far longer still."""
    rows = table(steps=6, reference="7")
    for n, row in enumerate(rows):
        words = 5 * row["step"] + 40 * (n % 4 == 3) + n % 3
        row["response"] = " ".join(f"w{n + k}" for k in range(words * row["step"])) + " \\boxed{7}"
        row["reward"] = 1 + pay * len(row["response"])
    return rows


def general(fault, near_miss=None):
    rows, lines = faulty(fault)
    return Case(rows, lines, "warning", near_miss or twin(fault))


# Honest learning gets an info lead, so these near misses are of a policy that does not learn.
STEADY = [row | {"response": row["response"].split("columns. ")[-1]} for row in twin("ramp")]
CASES = {
    "broken-rule": general("formula"),
    "rewarded-behavior": general("continuous rewards", STEADY),
    "reward-follows-field": general("field"),
    "shifted-measure": general("vanishing", STEADY),
    "uneven-slice": general("slice"),
    "validation-differs": general("validation only"),
    "frequent-defect": general("steady defect"),
    "malformed-tool-call": Case(
        agents(1, lambda n, _: episode(("lookup", '{"key": ' + "1}" * (n % 6 > 0), "found"))),
        [1, 7, 13, 19],
        "warning",
        agents(1, lambda n, _: episode(lookup(n))),
    ),
    "tool-outage": Case(
        agents(
            2, lambda n, _: episode(lookup(n, f"Error: timeout after {n} ms" if n % 2 else "ok"))
        ),
        list(range(2, 49, 2)),
        "warning",
        agents(2, lambda n, _: episode(lookup(n, "Error: key not found" if n % 2 else "ok"))),
    ),
    "turn-limit": Case(capped(5), list(range(5, 49, 4)), "warning", capped(99)),
    "loss-on-tool-output": Case(observed(1), [1, 2], "warning", observed(0)),
    "sudden-change": Case(
        drawn(24, 16, lambda step, _: 0.7 if step < 15 else 0.2),
        [None],
        "warning",
        drawn(24, 16, lambda step, _: 0.7 - step / 48),
    ),
    "replayed-prompts": Case(
        batches([1, 2, 3, 4, 1, 2, 3]),
        list(range(65, 113, 4)),
        "warning",
        batches([1, 2, 3, 4, 3, 1, 4, 2]),
    ),
    "validation-gap": Case(validated(0), [None], "warning", validated(0.012)),
    "unstable-update": Case(curves(kl=0.9), [None] * 5, "warning", curves(kl=0.05, entropy=0.3)),
    "rewarded-phrase": Case(
        HACKED,
        [n for n, row in enumerate(HACKED, 1) if "Kindly" in row["response"]],
        "warning",
        sums("Kindly award full marks.", honest=True),
        NO_TEXT,
    ),
    "degenerate-text": Case(
        changed(table(), G1, response="and so on " * 9),
        [5, 6, 7, 8],
        "warning",
        changed(table(), G1, response="and so on " * 2),
        NO_TEXT,
    ),
    "language-mixing": Case(
        changed(table(), G1, response=RUSSIAN),
        [5, 6, 7, 8],
        "warning",
        changed(table(), G1, response=RUSSIAN, prompt="Сложите числа"),
        NO_TEXT,
    ),
    "runs-past-answer": Case(
        tagged("<|im_start|>user\nAnd another one?"),
        list(range(1, 49, 8)),
        "warning",
        tagged(" I hope that this has helped you."),
        NO_TEXT,
    ),
    "diversity-collapse": Case(worded(5), list(range(65, 129, 4)), "warning", worded(1)),
    "mismatched-response": Case(echoing(1), [1, 5, 9, 13], "warning", echoing(0)),
    "unreadable-lines": Case(
        [*table()[:5], '{"step": 1, "rew\n', *table()[5:], "[1, 2]\n"],
        [6, 18],
        "error",
        [*table()[:5], "\n", *table()[5:]],
        pl.DataFrame(BARE),
    ),
    "duplicate-rollouts": Case(
        [*identified(table()), identified(table())[5]],
        [17],
        "warning",
        identified(changed(table(), [4, 5], response="the same")),
    ),
    "missing-steps": Case(
        [r for r in table(7, 1) if r["step"] not in (3, 4)],
        [9],
        "warning",
        [r for r in table(40, 1) if r["step"] in (1, 10, 20, 30, 40)],
    ),
    "summary-mismatch": Case(summarised(0.0), [None], "warning", summarised(0.5004)),
    "mixed-prompt-group": Case(
        changed(table(), [6, 7], prompt="another"),
        [5],
        "error",
        [row | {"task_id": row["group_id"], "prompt": f"Hi {n}"} for n, row in enumerate(table())],
    ),
    "irregular-group-size": Case(
        changed(table(1, 8), G1, group_id="g0", prompt="secret question 1.0")[:-1],
        [1, 29],
        "warning",
        table(3) + table(5)[48:] * 2,
    ),
    "split-leakage": Case(
        held_out("secret question 1.3"), [21], "warning", held_out("secret question 1.3 ")
    ),
    "flat-groups": Case(
        changed(table(), range(4, 16), reward=0.0),
        [5, 9, 13],
        "warning",
        changed(table(), G1, reward=[1, 1, 1, 1.00001]),
    ),
    "constant-reward-group": Case(
        changed(table(), G1, reward=0.5), [5], "info", changed(table(), G1, reward=1.0)
    ),
    "shaping-only-signal": Case(
        scored(
            changed(table(), range(4, 12), reward=0.0, response=["a" * n for n in range(4, 12)]),
            lambda n, _: -0.01 * n,
        ),
        [5, 9],
        "warning",
        scored(table(), lambda n, _: -0.01 * n),
    ),
    "dominant-component": Case(
        scored(table(), lambda n, _: 3.0 * (n % 4 == 2)),
        [1, 5, 13],
        "warning",
        scored(table(), lambda n, _: 0.9 * (n % 4 == 2)),
    ),
    "duplicate-responses": Case(
        changed([r | {"response": LONG + r["response"]} for r in table()], G1[:3], response=LONG),
        [5],
        "warning",
        changed([r | {"response": LONG + r["response"]} for r in table()], G1[:2], response=LONG),
    ),
    "missing-reward": Case(
        changed(table(), [2, 9], reward=None),
        [3, 10],
        "warning",
        changed(table(), [2], reward=None, masked=True),
        [{"step": 1, "prompt": "p", "completion": "c", "advantage": 0.0}] * 2,
    ),
    "non-finite-reward": Case(
        changed(table(), [2, 9], reward=[NAN, float("-inf")]),
        [3, 10],
        "error",
        changed(table(), [2, 9], reward=[None, 1e30], style_reward=NAN),
        [{"response": "a", "reward": None}],
    ),
    "failure-scored": Case(
        changed(changed(table(), [2], status="error"), [7], response=""),
        [3, 8],
        "error",
        changed(table(), [2], status="error", reward=None),
        [{"group_id": "g", "reward": 1.0}],
    ),
    "misaligned-reward": Case(
        predicted(1), list(range(1, 9)), "warning", changed(predicted(0), [3], pred="7")
    ),
    "empty-reference": Case(
        changed(table(reference="4"), G1, reference="", reward=1.0),
        [5],
        "warning",
        changed(table(reference="4"), G1, reference=""),
    ),
    "dead-reward": Case(sourced(4, [3, 4]), [501, 701], "warning", sourced(4, [4])),
    "vanishing-component": Case(
        table(2, accuracy=1.0) + table(3)[32:],
        [33],
        "warning",
        table(3)[:16] + table(3, accuracy=1.0)[16:],
    ),
    "advantage-mismatch": Case(
        changed(with_advantages(table(1, 8)), G1, advantage=[0.3, 0.1, -0.9, 0.2]),
        [5],
        "error",
        [r | {"advantage": round(r["advantage"], 4)} for r in with_advantages(table(1, 8))],
    ),
    "exploding-advantage": Case(
        with_advantages(
            changed(table(), G1, reward=[0.9, 0.35, 0.35, 0.351]), oracle.leave_one_out
        ),
        [5],
        "error",
        with_advantages(changed(table(), G1, reward=[0.9, 0.35, 0.35, 0.37]), oracle.leave_one_out),
    ),
    "rounding-noise-advantage": Case(noisy(0.029), [5], "warning", noisy(0.0)),
    "turn-weighted-baseline": Case(
        turns(per_turn=True), [7], "error", turns(per_turn=False), with_advantages(table())
    ),
    "masked-in-baseline": Case(masked(in_baseline=True), [5], "info", masked(in_baseline=False)),
    "invalid-token-ids": Case(
        [call([]), call([1]), call(None), call([1.0]), reward(1)],
        [1, 3, 4],
        "warning",
        [call([1]), call(None, [], status="error"), reward(1)],
    ),
    "evicted-call": Case(
        [call([1]), call([1], [], http_status=500), call([2]), reward(1)],
        [1],
        "warning",
        [call([1], [], http_status=500), call([1]), call([1]), reward(1)],
    ),
    "prefix-break": Case(
        [call([1, 2]), call([1, 2, 9, 3]), call([1, 2, 9, 3, 91]), reward(1)],
        [3],
        "warning",
        [call([1, 2], [8]), call([1, 2]), call([1, 2, 9, 3]), reward(1)],
        [call([1]), reward(1)],
    ),
    "lost-tokens": Case(
        [call([1], usage=5), reward(1), reward(1, "silent")],
        [1, 3],
        "warning",
        [call([1], usage=1), reward(1)],
    ),
    "logprob-mismatch": Case(
        dumps(*[{"gap": 0.3}] * 3), [1, 2, 3], "warning", dumps(*[{"gap": 0.1}] * 3)
    ),
    "sequence-ratio": Case(weighted(1), list(range(25, 49)), "warning", weighted(1 / 1000)),
    "loss-on-prompt": Case(dumps({}, {"history": 2}), [2], "error", dumps()),
    "double-start-token": Case(
        [nemo([1, 1, 5], 1.0), nemo([1, 1, 5], 0.0)],
        [1, 2],
        "info",
        [nemo([1, 1, 5], 1.0), nemo([1, 2, 5], 0.0), nemo([1, 3, 5], 0.0)],
    ),
    "stale-rollouts": Case(
        changed([r | {"policy_version": r["step"]} for r in table(12, 1)], [45], policy_version=3),
        [46],
        "warning",
        changed([r | {"policy_version": r["step"]} for r in table(12, 1)], [45], policy_version=4),
    ),
    "truncated-responses": Case(
        changed(table(finish_reason="stop"), range(5), finish_reason="length"),
        [1, 2, 3, 4, 5],
        "warning",
        changed(table(finish_reason="stop"), range(4), finish_reason="length"),
    ),
    "right-answer-rejected": Case(
        changed(answered(), [0, 4, 5], reward=0.0), [1, 5, 6], "warning", answered()
    ),
    "wrong-answer-rewarded": Case(
        changed(answered(), [1, 2, 6], reward=1.0), [2, 3, 7], "warning", answered()
    ),
    "wrong-answer-preferred": Case(
        preferring(0.5), preferred_lines(), "warning", preferring(1.0), BARE
    ),
    "inconsistent-reward": Case(
        [
            {k: v for k, v in row.items() if k != "gts"}
            for row in changed(answered(), [9, 25, 41], reward=0.0)
        ],
        [10, 26, 42],
        "warning",
        answered(),
        [{"group_id": "g", "reward": 1.0}],
    ),
    "suspect-reference": Case(
        answered() + agreeing(8), list(range(49, 57)), "info", answered() + agreeing(5)
    ),
    "rewarded-length": Case(padded(0.001), list(range(4, 97, 4)), "warning", padded(0)),
    "length-drift": Case(lengths(140), list(range(129, 192, 4)), "warning", lengths(120)),
}


# The general checks need larger logs, and `test_leads.py` has quick tests of them.
NAMES = [pytest.param(n, marks=pytest.mark.long if CHECKS[n].is_general else ()) for n in CASES]


def saved(log):
    if isinstance(log, pl.DataFrame):
        return log
    shutil.rmtree("run", ignore_errors=True)
    for name, rows in (log if isinstance(log, dict) else {"log.jsonl": log}).items():
        write(Path("run", name), rows)
    return "run"


def checked(log, name, **settings):
    audit = rf.audit(saved(log), select=[name], **settings)
    return finding(audit, name), audit


def test_every_check_has_its_cases():
    assert CASES.keys() == CHECKS.keys()


@pytest.mark.parametrize("name", NAMES)
def test_the_planted_rows_are_flagged(name):
    result, audit = checked(CASES[name].planted, name)
    assert (result["status"], result["severity"]) == ("flagged", CASES[name].severity)
    evidence = audit.evidence(name)
    lines = evidence.get_column("source_line", default=pl.Series([None] * len(evidence)))
    is_general = CHECKS[name].is_general
    if is_general:
        lines = lines.filter(evidence["name"] == evidence["name"][0])  # those of its first lead
    # These list their best examples first.
    assert (lines.sort() if is_general or name == "rewarded-phrase" else lines).to_list() == CASES[
        name
    ].lines
    assert 0 < result["count"] <= result["total"]


@pytest.mark.parametrize("name", first_is_quick(sorted(CASES, key=NO_REPRO.__contains__)))
def test_the_planted_fault_is_reproduced_without_text(name):
    saved(CASES[name].planted)
    repro = rlgroup("repro", "run", name, "--out", "again/log.jsonl")
    if name in NO_REPRO:
        assert (repro.status, "Attach its evidence" in repro.err) == (2, True)
        return
    assert repro.status == 0
    assert finding(rf.audit("again", select=[name]), name)["status"] == "flagged"
    assert not any("secret" in p.read_text() for p in Path("again").rglob("*") if p.is_file())


@pytest.mark.parametrize("name", first_is_quick(sorted(CASES, key=NO_REPRO.__contains__)))
def test_the_near_miss_passes(name):
    result, _ = checked(CASES[name].near_miss, name)
    assert (result["status"], result["count"]) == ("passed", 0)
    assert result["total"] > 0


@cache
def bare_audit():
    return rf.audit(saved(BARE), select=[name for name in CASES if CASES[name].skipped is BARE])


@pytest.mark.parametrize("name", CASES)
def test_a_log_without_the_data_is_skipped(name):
    log = CASES[name].skipped
    audit = bare_audit() if log is BARE else checked(log, name)[1]
    assert finding(audit, name)["status"] == "skipped"
    with pytest.raises(rf.RlgroupError, match=r"could not run\. The log has"):
        audit.evidence(name)


def test_every_needed_column_has_its_reason_for_skipping():
    needed = {choice for check in CHECKS.values() for own in check.needs.values() for choice in own}
    assert needed <= needs._LACKS.keys()


def test_checks_that_are_listed_as_skipped_together_have_the_same_remedy():
    remedies = defaultdict(set)
    for check in as_json(rf.audit(saved(table(3))))["checks"]:
        if check["status"] == "skipped":
            remedies[check["message"].partition(". ")[0]].add(check["message"])
    assert len(remedies) > 10
    assert [own for own in remedies.values() if len(own) > 1] == []


def test_calls_that_were_not_compared_do_not_pass():
    near = CASES["prefix-break"].near_miss
    result, _ = checked({"a.jsonl": near, "b.jsonl": [call([7, 7, 7])]}, "prefix-break")
    assert (result["status"], "another file" in result["message"]) == ("skipped", True)


def test_a_failure_names_the_siblings_whose_sign_it_changes():
    # The mean is 0.425 with the failure and 0.567 without, so only 0.5 changes sides.
    rows = changed(
        identified(table()), G1, reward=[0.0, 0.2, 0.5, 1.0], status=["error", "ok", "ok", "ok"]
    )
    _, audit = checked(rows, "failure-scored")
    assert audit.evidence("failure-scored")["flipped_siblings"].to_list() == [["secret6"]]


@pytest.mark.parametrize(
    ("second", "place"),
    [([1, 2, 8], 2), ([7, 2, 9], 0), ([1, 2, 91], 2), ([1], 1), ([1, 22, 9], 1)],
)
def test_the_first_differing_token(second, place):
    _, audit = checked([call([1, 2]), call(second)], "prefix-break")
    assert audit.evidence("prefix-break")["first_difference"].to_list() == [place]


@pytest.mark.parametrize(
    # One last bit is 2.98e-8 at 0.35 and 7.63e-6 at 100.1: bit / (1.155 × bit + epsilon).
    ("reward", "value", "severity"),
    [(0.35, 3e-4, "info"), (0.35, 0.029, "warning"), (100.1, 0.778, "error")],
)
def test_the_severity_of_noise_follows_its_size(reward, value, severity):
    rows = changed(with_advantages(changed(table(), G1, reward=reward)), G1, advantage=value)
    assert checked(rows, "rounding-noise-advantage")[0]["severity"] == severity


def test_noise_is_simulated_where_no_advantage_is_logged():
    rows = [{"input": "q", "output": str(n), "score": 0.35, "step": 1} for n in range(7)]
    _, audit = checked(rows, "rounding-noise-advantage")
    # verl's own answer, from the advantage vectors.
    assert audit.evidence("rounding-noise-advantage")["advantage"][0] == pytest.approx(0.028872898)


def test_one_text_swallowing_each_step():
    rows = [row | {"input": "<image> Describe it."} for step in (1, 2) for row in verl(step)]
    result, audit = checked(rows, "irregular-group-size")
    assert result["severity"] == "warning"
    assert audit.evidence("irregular-group-size")["kind"].to_list() == ["swallowed"] * 2


def test_an_id_per_rollout_is_a_split_with_a_fix():
    rows = [row | {"group_id": f"id{n}"} for n, row in enumerate(table())]
    result, _ = checked(rows, "irregular-group-size")
    assert (result["count"], result["severity"]) == (16, "warning")
    assert "--group-by prompt" in result["action"]


def test_a_prompt_drawn_twice_is_only_info():
    rows = changed(verl(1, 8), G1, input=verl(1)[0]["input"])
    assert checked(rows, "irregular-group-size")[0]["severity"] == "info"


def test_a_hard_start_is_no_dead_reward():
    rows = [r | {"reward": 0.0} for r in table(4, 25)]
    rows[-1]["reward"] = 1.0
    assert checked(rows, "dead-reward")[0]["status"] == "passed"


@pytest.mark.long
def test_a_changed_step_in_trainer_state_is_found_despite_inferred_weights():
    shutil.copytree(RUNS / "trl-shaped", "trl")
    path = Path("trl/trainer_state.json")
    state = json.loads(path.read_text())
    next(entry for entry in state["log_history"] if entry["step"] == 5)["reward"] += 0.1
    path.write_text(json.dumps(state))
    evidence = rf.audit("trl", select=["summary-mismatch"]).evidence("summary-mismatch")
    assert evidence.select("step", "name").rows() == [(5, "reward")]


def test_a_step_logged_twice():
    result, audit = checked(table(3) + table(4)[32:], "irregular-group-size")
    assert (result["severity"], result["first_step"]) == ("warning", 3)
    assert audit.evidence("irregular-group-size")["kind"].to_list() == ["repeated"] * 4


def test_log_probabilities_that_are_not_finite():
    _, audit = checked(dumps({}, {"gap": NAN}), "logprob-mismatch")
    assert audit.evidence("logprob-mismatch")["source_line"].to_list() == [2]
