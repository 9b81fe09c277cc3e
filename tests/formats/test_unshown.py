"""Where a log leaves something unclear, no default gives a wrong number or leaks text."""

import random
from pathlib import Path

import polars as pl
import pytest
from logs import first_is_quick, flagged, write

import rlgroup_frames as rf


@pytest.mark.parametrize("field", first_is_quick(["task", "group"]))
def test_no_text_hashes_a_question_of_one_word(field):
    questions = ["Kilimanjaro", "follow-up", "C6H12O6"]
    rows = [{field: text, "reward": n} for text in questions for n in (0, 1)]
    for row in rows:
        row["prompt"] = row[field] if row[field] == "C6H12O6" else f"Define {row[field]}"
    run = rf.read(write(Path("log.jsonl"), rows), no_text=True)
    assert [text for text in questions if text in run.rollouts.collect().write_json()] == []
    assert run.groups.collect()["n_rollouts"].to_list() == [2, 2, 2]


@pytest.mark.long
@pytest.mark.parametrize(
    ("prompt", "is_fault"),
    [
        ("What is the capital of country {n}?", True),
        ("{city} is the seat of king {n}. Where does he live?", True),
        ("What is the capital of country {n}? Answer in upper case.", False),
        ("Shout this {n} times louder: {city}", False),
    ],
)
def test_minding_case_is_a_fault_unless_the_prompt_asks(prompt, is_fault):
    rows = [
        {"step": n // 5, "prompt": prompt.format(n=n, city=city), "ground_truth": city.upper()}
        | {"response": f"<answer>{said}</answer>", "reward": float(said == city.upper())}
        for n, city in enumerate(["oslo", "lima", "accra", "hanoi"] * 10)
        for said in (city.upper(), city.upper(), city, "nowhere")
    ]
    audit = rf.audit(pl.DataFrame(rows), select=["right-answer-rejected"])
    assert ("warning" in flagged(audit).values() or "error" in flagged(audit).values()) == is_fault


@pytest.mark.long
def test_unsolvable_prompts_stay_flat_in_larger_groups():
    dice = random.Random(0)
    rows = [
        {"step": 1, "prompt": f"q{n}", "reward": float(n % 5 > 1 and dice.random() < 0.5)}
        for n in range(500)
        for _ in range(8)
    ]
    flat = rf.read(pl.DataFrame(rows)).group_sizes([64])["flat_share"].item()
    assert flat == pytest.approx(0.4, abs=0.01)


def test_no_pass_rate_is_given_on_a_scale_that_the_threshold_does_not_fit():
    rows = [
        {"step": 1, "prompt": prompt, "reward": reward}
        for prompt, rewards in {"hard": [1, 2, 2, 3], "easy": [10, 10, 10, 10]}.items()
        for reward in rewards
    ]
    found = rf.read(pl.DataFrame(rows)).curate().sort("prompt")
    assert found.select("decision", "pass_rate").rows() == [("retire", 1.0), ("keep", None)]


def test_unmarked_evaluations_stop_the_audit():
    for step in range(1, 10):
        asked = "held out" if step % 3 == 0 else f"step {step}"
        rows = [
            {"step": step, "prompt": f"{asked} {n // 2}", "completion": f"{step} {n}"}
            | {"accuracy": float(n % 2), "advantage": n % 2 - 0.5}
            for n in range(4)
        ]
        Path("logs").mkdir(exist_ok=True)
        pl.DataFrame(rows).write_parquet(f"logs/completions_{step:05}.parquet")
    with pytest.raises(rf.RlgroupError, match=r"steps 3, 6.* 9 .*trainer_state\.json"):
        rf.read("logs")
    assert len(rf.read("logs", columns={"split": "text:train"}).rollouts.collect()) == 36
