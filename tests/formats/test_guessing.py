"""Fields that are found by their names and values, and the questions about the rest.

The stand-ins are synthetic logs in the shapes of real ones.
"""

import re
import shlex
from pathlib import Path

import pytest
from logs import first_is_quick, rlgroup, write

import rlgroup_frames as rf

STAND_INS = Path(__file__).parent.parent / "data" / "faults" / "stand-ins"
# Three prompts with four rollouts each: the prompt, the response, a verdict and a bonus.
ROLLOUTS = [
    (f"What is {n // 4} + 7?", f"I think that it is {n}", int(n % 4 == 0), n % 2 / 2)
    for n in range(12)
]
GROUPS = [list(zip(*ROLLOUTS[n : n + 4], strict=True)) for n in (0, 4, 8)]


def read(rows, **settings):
    write(Path("logs/log.jsonl"), rows)
    return rf.read("logs", **settings)


def answered(path):
    """The question about a log, and the run that its command reads."""
    with pytest.raises(rf.RlgroupError) as error:
        rf.read(path)
    program, command, given, *flags = shlex.split(str(error.value).splitlines()[-1])
    assert (program, command, given, *set(flags[::2])) == (
        "rlgroup",
        "audit",
        str(path),
        "--column",
    )
    return str(error.value), rf.read(given, columns=dict(f.split("=") for f in flags[1::2]))


def figures(run):
    rows = run.rollouts.collect()
    steps = rows["step"].drop_nulls().n_unique()
    return len(rows), len(run.groups.collect()), steps, round(rows["reward"].mean(), 6)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "expected", "shown"),
    [
        ("grpo-ranks", (24, 12, 0, 0.25), "reference from Correct Answer (Numeric)"),
        ("autoresearch", (264, 129, 120, 0.801515), "autoresearch: 240 rollouts in 120 steps"),
        ("markovian", (300, 300, 300, 0.671013), "response from Example.Actor Reasoning"),
        ("reasoning-loop", (800, 80, 0, 0.61875), "response from reasoning"),
        ("countdown", (50, 50, 2, 0.38), "response from raw_generation"),
        ("omni", (204, 5, 0, 0.343235), "turn from step"),
        ("dapo-collapse", (300, 150, 150, 2.85), "reward from rewards.total"),
        ("dapo-format", (800, 200, 100, 2.04375), "reference from solution"),
    ],
)
def test_stand_ins_are_read_with_no_flags(name, expected, shown):
    run = rf.read(STAND_INS / name)
    assert figures(run) == expected
    assert shown in " ".join(repr(run).split())


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "expected", "offered"),
    [
        ("seal", (60, 12, 2, 0.342667), "articles.completions.stats.gain_mean (e.g. "),
        ("vrl", (80, 80, 2, 0.5125), "Correctness_Score (e.g. 1), Math_verify_score (e.g. 1)"),
        ("tutor", (60, 60, 60, -0.183333), "no prompt, response, group or task field"),
    ],
)
def test_stand_ins_are_read_by_the_command_in_their_question(name, expected, offered):
    question, run = answered(STAND_INS / name)
    assert offered in question
    assert figures(run) == expected


SHAPES = {
    "lists in an object": [
        {"question": q[0], "generated_texts": r, "rewards": {"format": b, "total": v}}
        for q, r, v, b in GROUPS
    ],
    "lists under other names": [
        {"prompt": q[0], "sampled_answers": r, "total_rewards": v, "mean_reward": 0.25}
        for q, r, v, _ in GROUPS
    ],
    "verdicts beside an accuracy": [
        {"question": q[0], "accuracy": 0.25}
        | {"generations": [{"text": t, "correct": bool(c)} for t, c in zip(r, v, strict=True)]}
        for q, r, v, _ in GROUPS
    ],
    "objects beside the responses": [
        {"prompt": q[0], "completions": r, "rewards": [{"acc": 1, "reward": c} for c in v]}
        for q, r, v, _ in GROUPS
    ],
    "lists beside their mean": [
        {"prompt": q[0], "completion_list": r, "rewards": v, "reward": 0.25}
        for q, r, v, _ in GROUPS
    ],
    "a weighted total among details": [
        {"prompt": q, "response": r, "reward_details": {"acc": b, "total": v}}
        for q, r, v, b in ROLLOUTS
    ],
    "a gold output": [
        {"instruction": q, "input": "", "output": "It is 7", "model_answer": r, "Reward": v}
        for q, r, v, _ in ROLLOUTS
    ],
    "a total among its parts": [
        {"user_prompt": q, "llm_response": r, "task_reward": v - b, "format_reward": b, "total": v}
        for q, r, v, b in ROLLOUTS
    ],
    "a total beside a verdict": [
        {"prompt": q, "response": r, "correct": b > 0, "total_reward": v} for q, r, v, b in ROLLOUTS
    ],
    "a judge beside the policy": [
        {"sample": {"query": q, "judge_response": f"No {r}", "policy_output": r}}
        | {"metrics": {"finalReward": v}}
        for q, r, v, _ in ROLLOUTS
    ],
    "a whole answer beside its last word": [
        {"problem": q, "predicted_answer": r[-2:], "solution": r, "is_correct": bool(v)}
        for q, r, v, _ in ROLLOUTS
    ],
}


@pytest.mark.parametrize("shape", first_is_quick(SHAPES))
def test_the_same_rollouts_are_found_in_any_shape(shape):
    rows = read(SHAPES[shape]).rollouts.collect().select("prompt", "response", "reward").rows()
    assert rows == [rollout[:3] for rollout in ROLLOUTS]


@pytest.mark.parametrize(
    "names",
    first_is_quick(
        [
            ("total", "acc"),
            ("score", "passed"),
            ("judge_score", "is_correct"),
            ("task_reward", "format_reward"),
        ]
    ),
)
def test_two_rewards_that_differ_are_asked_about(names):
    rows = [{"prompt": q, "response": r, names[0]: b, names[1]: v} for q, r, v, b in ROLLOUTS]
    with pytest.raises(rf.RlgroupError, match=rf"(?=.*{names[0]} \(e.g. 0.5\)).*{names[1]} \("):
        read(rows)


def rows_with(**fields):
    return [
        {"prompt": q, "response": r, "reward": v} | {name: f(n) for name, f in fields.items()}
        for n, (q, r, v, _) in enumerate(ROLLOUTS)
    ]


@pytest.mark.long
def test_a_data_source_is_the_same_for_all_siblings():
    assert read(rows_with(env_id=lambda n: n % 4)).rollouts.collect()["data_source"].count() == 0
    assert read(rows_with(env_id=lambda n: n // 4)).rollouts.collect()["data_source"].count() == 12


@pytest.mark.long
def test_a_batch_is_a_step_only_in_a_log_of_training():
    assert figures(read(rows_with(batch_idx=lambda n: n // 4, loss=lambda n: 0.1)))[2] == 3
    assert figures(read(rows_with(batch_idx=lambda n: n // 4)))[2] == 0


@pytest.mark.long
def test_steps_of_a_log_that_is_sorted_by_prompt_are_no_turns():
    rows = [
        {"prompt": f"Q{q}", "response": f"A{step}", "reward": step % 2, "step": step}
        for q in range(6)
        for step in (1, 2, 3)
    ]
    assert figures(read(rows))[2] == 3


@pytest.mark.parametrize(
    ("column", "value", "kind"),
    [
        ("logprob_error", [0.1, 0.2], "a list"),
        ("reward", "good", "text"),
        ("step", {}, "an object"),
    ],
)
def test_a_field_of_the_wrong_type_is_refused(column, value, kind):
    with pytest.raises(rf.RlgroupError, match=f"odd is {kind}, .* cannot be the {column}"):
        read(rows_with(odd=lambda n: value), columns={column: "odd"})


def count_stored():
    rf.audit("logs", out="out", select=["flat-groups"], report=False)
    return len(rf.read("out").rollouts.collect())


@pytest.mark.long
def test_a_subset_counts_again_once_it_has_rows_of_its_own():
    rows = rows_with()
    write(Path("logs/all.jsonl"), rows)
    write(Path("logs/kept.jsonl"), rows[::3] + rows[1::3])
    assert count_stored() == 12
    write(Path("logs/kept.jsonl"), [*rows[::3], *rows[1::3], rows[0] | {"response": "New"}])
    assert count_stored() == 21


def test_markdown_is_refused_with_a_way_round():
    write(Path("logs/rollouts.md"), ["# Step 1\n"])
    with pytest.raises(rf.RlgroupError, match=r"Markdown is not read.*audit\(frame\)"):
        rf.read("logs")


@pytest.mark.long
def test_ids_that_start_again_do_not_join_prompts():
    rows = [{"prompt_id": n // 4 % 2, "prompt": f"Q{n // 4}", "reward": n % 2} for n in range(16)]
    assert figures(read(rows))[1] == 4


def test_the_responses_of_two_models_are_asked_about():
    rows = [
        {"prompt": q, "sft_response": r, "rl_response": f"{r}!", "reward": v}
        for q, r, v, _ in ROLLOUTS
    ]
    with pytest.raises(rf.RlgroupError, match=r"response=rl_response or .*response=sft_response"):
        read(rows)


@pytest.mark.long
def test_a_phrase_that_takes_over_is_shown_without_siblings():
    assert re.search(
        r"Learned .*This puzzle",
        rlgroup("audit", STAND_INS / "markovian", "--out", "out", "--no-report").out,
    )


@pytest.mark.long
def test_rollouts_picked_for_review_lack_no_steps():
    audit = rf.audit(STAND_INS / "tutor", columns={"reward": "reward"}, select=["missing-steps"])
    assert audit.findings["status"].to_list() == ["skipped"]


@pytest.mark.parametrize(
    "name", first_is_quick(["valid", "is_ok", "avg_score", "r", "em", "model_correct"])
)
def test_the_only_score_is_the_reward(name):
    rows = [
        {"prompt_id": n // 4, "prompt": q, "response": r, name: v, "latency": b}
        for n, (q, r, v, b) in enumerate(ROLLOUTS)
    ]
    assert figures(read(rows)) == (12, 3, 0, 0.25)


def test_a_weak_name_beside_another_measure_is_asked_about():
    rows = [{"prompt": q, "response": r, "valid": bool(v), "bleu": b} for q, r, v, b in ROLLOUTS]
    with pytest.raises(rf.RlgroupError, match=r"valid \(e.g. true\).*bleu \(e.g. 0.5\)"):
        read(rows)


def test_a_count_of_passed_tests_is_asked_about():
    with pytest.raises(rf.RlgroupError, match="no reward field"):
        read([{"prompt": q, "response": r, "tests_passed": 7 * v} for q, r, v, _ in ROLLOUTS])


def test_the_mean_of_a_batch_is_not_the_reward_of_its_sample():
    rows = [{"step": n, "prompt": "Q", "response": f"A{n}", "avg_reward": n / 9} for n in range(9)]
    with pytest.raises(rf.RlgroupError, match="no reward field"):
        read(rows)


def test_an_id_is_not_offered_as_the_reward():
    rows = [
        {"prompt_id": b * 2, "prompt": q, "response": r, "bleu": 5 * v} for q, r, v, b in ROLLOUTS
    ]
    write(Path("logs/log.jsonl"), rows)
    assert figures(answered("logs")[1])[3] == 1.25


@pytest.mark.long
def test_an_empty_reward_and_a_version_do_not_compete_with_a_score():
    rows = [
        {"prompt": q, "response": r, "check": {"overall_score": v}}
        | {"reward": {"score": None, "reward_version": "1.0"}}
        for q, r, v, _ in ROLLOUTS
    ]
    assert figures(read(rows)) == (12, 3, 0, 0.25)


@pytest.mark.long
def test_steps_as_keys_keep_the_rollouts_that_lost_their_text():
    examples = [{"id": n, "question": "Q", "response": f"A{n}", "em": n % 2} for n in range(4)]
    bare = [{"id": n, "em": 0, "num_calls": 1} for n in range(4)]
    run = read([{"step_1": {"n": 9, "examples": examples}, "step_2": {"n": 9, "examples": bare}}])
    assert run.rollouts.collect()["step"].to_list() == [1] * 4 + [2] * 4


@pytest.mark.parametrize("name", first_is_quick(["steps", "trajectory"]))
def test_the_turns_of_an_episode_are_its_response(name):
    turns = [{"thought": "Look", "action": "ls", "observation": "a.txt", "reward": 0}] * 2
    rows = read([{name: turns, "reward": n} for n in (0, 1)]).rollouts.collect()
    assert rows["reward"].to_list() == [0, 1]
    assert rows["response"][0] == "\n\n".join(["[assistant]\nLook\nls\n\n[tool]\na.txt"] * 2)


@pytest.mark.long
def test_a_difficulty_is_not_suggested_as_the_step():
    def describe(name):
        return repr(
            read([{"prompt": f"Q{n // 2}", "reward": n % 2, name: n // 8} for n in range(16)])
        )

    assert "step=round" in describe("round")
    assert "step=" not in describe("difficulty")


def test_the_offered_command_keeps_the_typed_options():
    write(Path("logs/log.jsonl"), [{"prompt": "Q", "response": "A", "bleu": 0.5}])
    last = rlgroup("audit", "logs", "--out", "my out").err.splitlines()[-1]
    assert last.strip() == "rlgroup audit logs --out 'my out' --column reward=bleu"


@pytest.mark.long
def test_false_starts_are_counted():
    # Its steps begin 1, 1, 2, 2, 1, 3, 1, 1, 2, 1.
    said = rlgroup("audit", STAND_INS / "autoresearch", "--out", "out", "--no-report").words
    assert "restarts at least 3 times" in said
    assert "usual `mean_reward`" not in said
    leads = rf.read("out").leads.collect()
    last = leads.filter(run_id="autoresearch")
    assert set(last["severity"]) == {"info"}
    assert re.search(r"Wrong answers get a reward of 0\.6\b.* right .* 1\b", last["message"][0])
    assert leads.filter(check="irregular-group-size")["severity"].to_list() == ["info"]


@pytest.mark.long
def test_a_count_is_no_outcome():
    def check_outcomes(value):
        write(Path("logs/log.jsonl"), rows_with(correct=value))
        return rf.audit("logs", select=["shaping-only-signal"]).findings["status"].item()

    assert check_outcomes(lambda n: n % 2) != "skipped"
    assert check_outcomes(lambda n: 135 + n) == "skipped"


@pytest.mark.long
def test_a_penalty_that_overrides_the_reward_breaks_no_rule():
    run = rf.audit(STAND_INS / "tutor", columns={"reward": "reward"})
    assert "warning" not in run.leads["severity"].to_list()


@pytest.mark.parametrize(("reward", "n_rollouts"), [(lambda n, k: n % 2, 12), (lambda n, k: k, 24)])
def test_rows_that_share_an_id_and_a_reward_are_parts_of_one_rollout(reward, n_rollouts):
    rows = [
        {"prompt": f"Q{n // 4}", "response": f"A{n}.{k}", "reward": reward(n, k)}
        | {"trajectory_id": f"t{n}", "segment": k}
        for n in range(12)
        for k in range(1 + n % 3)
    ]
    rows[1]["reward"] = None
    assert len(read(rows).rollouts.collect()) == n_rollouts
