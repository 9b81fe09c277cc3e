"""tinker-cookbook's summaries."""

from pathlib import Path

from logs import read_lines, write
from sample_logs import MORE, rollouts


def test_tinker_keeps_two_evaluations_of_an_iteration_apart():
    rows = read_lines(
        MORE / "tinker-cookbook/run/iteration_000000/eval_test_rollout_summaries.jsonl"
    )
    turns = [{"ob_len": 5, "ac_len": 2}, {"ob_len": 9, "ac_len": 3}]
    for label in ("a", "b"):
        own = [row | {"split": f"eval/{label}", "steps": turns} for row in rows]
        write(Path(f"run/iteration_000000/eval_{label}_rollout_summaries.jsonl"), own)
    found = rollouts("run")
    assert found["group_id"].value_counts()["count"].to_list() == [4] * 4
    figures = found.select("split", "prompt_tokens", "response_tokens", "n_turns").unique()
    assert figures.rows() == [("validation", 5, 5, 2)]
