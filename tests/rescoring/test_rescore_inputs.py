"""Graders get what their trainer gave them. The logs are synthetic, in each writer's shape."""

import functools
import json
import re
from pathlib import Path

import polars as pl
import pytest
from logs import first_is_quick, rlgroup, table, write

import rlgroup_frames as rf
from rlgroup_frames._rescoring.choosing import choose_rollouts
from rlgroup_frames._rescoring.inputs import list_inputs
from rlgroup_frames._rescoring.signatures import Caller

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 60+52?"}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 60, "b": 52}}}
WITH_TOOLS = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "add", "content": "112"},
    {"role": "assistant", "content": "It is\n\n[tool]\n\\boxed{112}"},
]
VERL = [
    {"input": "q", "output": f"#### {n}", "gts": "45", "score": float(n == 45), "step": 1}
    for n in (45, 46)
]


@pytest.fixture(scope="module")
def verl(tmp_path_factory):
    return rf.read(write(tmp_path_factory.mktemp("verl") / "1.jsonl", VERL)).rollouts.collect()


def call(function, rows, fields=None, is_trl=False):
    caller, given = Caller(function), list_inputs(rows, fields or {}, is_trl=is_trl)
    calls = [given] if caller.takes_groups else [[one] for one in given]
    return [value for rollouts in calls for value in caller.call(rollouts)]


@pytest.mark.parametrize("completion", [WITH_TOOLS, WITH_TOOLS[-1:]])
def test_trl_graders_get_the_logged_messages_and_values(completion):
    logged = [json.dumps(m) for m in completion] if len(completion) > 1 else completion
    row = {"step": 1, "prompt": PROMPT, "completion": logged, "answer": 112, "level": 3}
    rows = [row | {"accuracy_reward": r, "advantage": (r - 0.5) * 1.414} for r in (0.0, 1.0)]
    pl.DataFrame(rows).write_parquet("completions_00001.parquet")

    def echo(prompts, completions, answer, log_extra, trainer_state, completion_ids, **kwargs):
        log_extra("answer", answer)
        return list(
            zip(prompts, completions, map(repr, answer), map(repr, kwargs["level"]), strict=True)
        )

    stored = rf.read("completions_00001.parquet").rollouts.collect()
    assert call(echo, stored, is_trl=True) == [(PROMPT, completion, "112", "3")] * 2
    as_verifiers = call(lambda prompt, completion, answer, **_: (prompt, completion), stored)
    assert as_verifiers == [(PROMPT, completion)] * 2


def routed(data_source, solution_str, ground_truth, extra_info=None):
    return float(data_source == "gsm8k" and solution_str.endswith(ground_truth))


def forgiving(data_source, solution_str, ground_truth, extra_info=None):
    try:
        return (extra_info or {}).get("weight", 1)
    except BaseException:
        return 0


@pytest.mark.parametrize(
    "grader",
    [
        lambda data_source, solution_str, ground_truth: solution_str.endswith(ground_truth),
        lambda source, text, truth, info: text.endswith(truth),
        lambda solution_str, ground_truth, strict=True, **_: solution_str.endswith(ground_truth),
        lambda data_sources, solution_strs, ground_truths, extra_infos: map(
            str.endswith, solution_strs, ground_truths
        ),
        lambda completion, answer, **kwargs: completion[-1]["content"].endswith(answer),
        lambda completion, answer: completion.endswith(answer),
        lambda prompt, response, reference: prompt == "q" and response.endswith(reference),
        lambda completions, answers, **_: [
            c[-1]["content"][-2:] == answers[0] for c in completions
        ],
    ],
)
def test_supported_signatures(verl, grader):
    assert call(grader, verl) == [True, False]


@pytest.mark.parametrize(
    "grader",
    [lambda task, trace: 1, lambda parser, completion, answer: 1, lambda args, sample, **kwargs: 1],
)
def test_signatures_that_need_a_trainers_objects_are_refused(grader):
    with pytest.raises(TypeError, match="which no log holds"):
        Caller(grader)


@pytest.mark.parametrize(
    ("grader", "name", "source", "rewards"),
    [
        (routed, "data_source", "text:gsm8k", [1, 0]),
        (functools.partial(routed), "data_source", "none", [0, 0]),
        (
            lambda data_source, solution_str: len(re.findall("g", data_source)),
            "data_source",
            "text:g",
            [1, 1],
        ),
        (forgiving, "weight", "json:2", [2, 2]),
        (forgiving, "weight", "none", [1, 1]),
        (lambda solution_str, extra_info: extra_info["n"], "n", "step", [1, 1]),
        (lambda completions, **kwargs: kwargs.get("w", [7, 7]), "w", "json:2", [2, 2]),
        (lambda completions, **kwargs: kwargs.get("w", [7, 7]), "w", "none", [7, 7]),
        (lambda completions, **kwargs: [kwargs["w"][n] for n in (0, 1)], "w", "json:2", [2, 2]),
        (
            lambda completion_ids, **_: map(len, completion_ids),
            "completion_ids",
            "json:[5]",
            [1, 1],
        ),
        (
            lambda completions, trainer_state: [trainer_state.global_step] * 2,
            "trainer_state.global_step",
            "step",
            [1, 1],
        ),
    ],
)
def test_a_field_that_the_log_lacks_is_asked_for(verl, grader, name, source, rewards):
    with pytest.raises(rf.RlgroupError, match=f"uses `{name}`.*--field {name}="):
        call(grader, verl)
    assert call(grader, verl, {name: source}) == rewards


def test_what_only_validation_logs_is_lacking_in_training(verl):
    rows = verl.with_columns(
        split=pl.Series(["validation", "train"]), data_source=pl.Series(["gsm8k", None])
    )
    with pytest.raises(rf.RlgroupError, match="uses `data_source`"):
        call(routed, rows)


def test_a_key_that_other_rollouts_have_is_merely_absent(verl):
    rows = verl.with_columns(extra=pl.Series(['{"extra_info":{"weight":3}}', None]))
    assert call(forgiving, rows) == [3, 1]
    with pytest.raises(rf.RlgroupError, match="no field 'wieght'"):
        call(forgiving, rows, {"weight": "wieght"})


@pytest.mark.parametrize(
    "case",
    first_is_quick(
        [
            ("data_source == 'a'", "--field data_source=text:VALUE"),
            ("1 / 0", "failed on all 2 rollouts"),
        ]
    ),
)
def test_nothing_is_written_if_the_grader_cannot_grade(case):
    body, cause = case
    Path("g.py").write_text(f"def f(data_source, solution_str): return {body}")
    log = write(Path("1.jsonl"), VERL)
    result = rlgroup("rescore", log, "--with", "g.py:f", "--out", "new", "--workers", 1)
    assert (result.status, cause in result.words, Path("new").exists()) == (2, True, False)


def test_failures_and_zeros_are_not_counted_as_reversals():
    # The old rewards are 1000, 1100, 0111 and 0101.
    new = [None, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 1, 0, 1]
    rows = [row | {"new": n} for row, n in zip(table(2), new * 2, strict=True)]
    run = rf.rescore(
        pl.DataFrame(rows),
        lambda solution_str, extra_info: extra_info["new"],
        steps=(2, 2),
        workers=1,
    )
    (found,) = run.sql("from rescored_sources").to_dicts()
    counts = {"n_rollouts": 16, "n_failed": 1, "n_changed": 5, "n_sign_changes": 4, "n_to_zero": 4}
    counts |= {"n_from_zero": 0, "groups_lost": 1, "groups_gained": 0}
    expected = counts | {"old_mean": 7 / 15, "new_mean": 8 / 15, "correlation": 0}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_sample_has_whole_groups_and_grows_around_a_smaller_one():
    rows = pl.DataFrame(table(10, run_id="r", split="train", source_file="a")).with_row_index(
        "source_line"
    )
    rows = rows.with_columns(rollout_id=pl.col("source_line").cast(pl.String))
    small, large = (
        choose_rollouts(rows.lazy(), 10, None),
        choose_rollouts(rows.reverse().lazy(), 40, None),
    )
    assert small.group_by("step", "group_id").len()["len"].to_list() == [4, 4, 4]
    assert len(large) == 40
    assert set(small["rollout_id"]) < set(large["rollout_id"])
