"""The user's dataset without the retired prompts, and estimates for other group sizes."""

import itertools
import json
import random
import re
import statistics
from collections import defaultdict
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs import RUNS, first_is_quick, rlgroup, write

import rlgroup_frames as rf

SYSTEM = "Be brief."
TEMPLATES = {
    "bare": "{q}",
    "qwen": "system\nBe brief.\nuser\n{q}\nassistant\n",
    "chatml": "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{q}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n",
    "llama": "system\n\nToday Date: 26 Jul 2024\n\nBe brief.user\n\n{q}assistant\n\n",
    "gemma": "user\nBe brief.\n\n{q}\nmodel\n",
    "deepseek": "Be brief.<｜User｜>{q}<｜Assistant｜>",
    "mistral": "<s>[INST] Be brief.\n\n{q} [/INST]",
    "unknown": "Be brief. Problem: {q} Think step by step.\nSolution:",
}


def run_of(wins, template="{q}", ids=None):
    """Each question is used once, with the given number of passes in four rollouts."""
    rows = [
        {"step": 1, "prompt": template.format(q=question), "reward": float(n < passes)}
        | ({"task_id": ids[place]} if ids else {})
        for place, (question, passes) in enumerate(wins.items())
        for n in range(4)
    ]
    return rf.read(pl.DataFrame(rows))


def verl_row(question, index, answer="1"):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    extra = {"index": index, "split": "train"}
    return {"prompt": messages, "reward_model": {"ground_truth": answer}, "extra_info": extra}


def verdicts(run, rows):
    found = run.next_dataset(write(Path("d.jsonl"), rows))
    return [f"{match} {decision}" for match, decision in found.select("match", "decision").rows()]


@pytest.mark.parametrize("name", first_is_quick(sorted(TEMPLATES, key=lambda name: name != "qwen")))
def test_a_question_within_another_does_not_match(name):
    run = run_of({"What is 1 + 23": 4, "What is 4 + 5": 4, "Name a prime": 2}, TEMPLATES[name])
    questions = ["What is 1 + 2", "What is 1 + 23", "What is 4 + 5 + 6", "Name a prime", "4 + 5"]
    expected = ["unmatched keep", "matched retire", "unmatched keep", "matched keep"]
    for rows in ([verl_row(q, 0) for q in questions], [{"text": q} for q in questions]):
        assert verdicts(run, rows) == [*expected, "unmatched keep"]


@pytest.mark.parametrize(
    "name", first_is_quick(["chatml", "qwen", "llama", "gemma", "deepseek", "mistral"])
)
def test_previews_show_the_question(name):
    decided = run_of({"What is 1?": 4, "What is 2?": 0}, TEMPLATES[name]).curate()
    assert sorted(decided["question"]) == ["What is 1?", "What is 2?"]


def test_parquet_keeps_its_schema_and_order():
    run = run_of({"Q 7": 4, "Q 1500": 4, "Q 3": 1}, TEMPLATES["qwen"])
    table = pa.Table.from_pylist([verl_row(f"Q {n}", n) for n in range(2000)])
    table = table.append_column("level", pa.array([1] * 2000, pa.int8()))
    pq.write_table(table.replace_schema_metadata({"huggingface": "{}"}), "d.parquet")
    run.next_dataset("d.parquet", "next.parquet")
    before, after = pq.read_table("d.parquet"), pq.read_table("next.parquet")
    assert after.schema.equals(before.schema, check_metadata=True)
    assert after.to_pylist() == [r for n, r in enumerate(before.to_pylist()) if n not in (7, 1500)]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("d.jsonl", '{"q":"a"}\r\n{"q": "b", "x": 1.50}\r\n', '{"q": "b", "x": 1.50}\r\n'),
        ("d.json", '[\n {"q": "a"},\n {"q": "b", "x": NaN}\n]\n', '[\n {"q": "b", "x": NaN}\n]\n'),
        ("d.json", '{"q": "b"}\n{"q": "a"}', '{"q": "b"}\n'),
        ("d.csv", '\ufeffq;x\r\n"c\nd";007\r\na;1\r\n', '\ufeffq;x\r\n"c\nd";007\r\n'),
    ],
)
def test_text_files_keep_their_bytes(name, before, after):
    Path(name).write_bytes(before.encode())
    run_of({"a": 4, "b": 1}).next_dataset(name, f"next-{name}")
    assert Path(f"next-{name}").read_bytes() == after.encode()


def test_ids_match_unless_the_question_disagrees():
    run = run_of({"Q a": 4, "Q b": 4, "Q c": 4}, TEMPLATES["qwen"], ids=[10, 11, 12])
    assert verdicts(run, [{"id": 11}, {"id": 1}]) == ["matched retire", "unmatched keep"]
    rows = [verl_row("Q a", 10), verl_row("Q b", 11), verl_row("Q z", 12)]
    assert verdicts(run, rows) == ["matched retire", "matched retire", "ambiguous keep"]
    renumbered = [verl_row("Q z", 10), verl_row("Q a", 11)]
    assert verdicts(run, renumbered) == ["unmatched keep", "matched retire"]


@pytest.mark.long
def test_copies_retire_together_and_rows_in_doubt_stay():
    run = run_of({"a": 4, "b": 4})
    rows = [{"question": q, "answer": answer} for q, answer in ("a1", "a1", "b1", "b2")]
    assert verdicts(run, rows) == ["matched retire"] * 2 + ["ambiguous keep"] * 2
    two = run_of({"system\nOne\nuser\nQ": 4, "system\nTwo\nuser\nQ": 1})
    assert verdicts(two, [{"question": "Q"}]) == ["ambiguous keep"]
    assert verdicts(two, [verl_row("Q", 0)]) == ["unmatched keep"]


def test_mistakes_are_named_and_write_nothing():
    run, data = run_of({"a": 4}), write(Path("d.jsonl"), [{"q": "a"}])
    Path("link.jsonl").symlink_to(data)
    Path("torn.jsonl").write_text('{"q": "a"}\n{"q"')
    Path("d.parquet").write_text("no table")
    for dataset, out, message in [
        (data, "link.jsonl", "is the dataset itself"),
        (data, "next.csv", "must end in .jsonl"),
        ("torn.jsonl", "next.jsonl", "torn.jsonl: line 2 is invalid JSON"),
        ("d.parquet", "next.parquet", "Cannot read the dataset d.parquet"),
        ("none.csv", "next.csv", "is not a file"),
    ]:
        with pytest.raises(rf.RlgroupError, match=message):
            run.next_dataset(dataset, out)
    assert (json.loads(data.read_text()), list(Path().glob("next*"))) == ({"q": "a"}, [])


def test_the_command_judges_by_the_latest_groups():
    rows = [
        {"step": step, "prompt": "late", "reward": float(n < passes)}
        for step, passes in enumerate([0, 1, 4, 4, 4])
        for n in range(4)
    ]
    log, data = write(Path("a.jsonl"), rows), write(Path("d.jsonl"), [{"q": "late"}, {"q": "new"}])
    run = rf.read(log)
    assert [run.curate(last=n)["decision"].item() for n in (None, 4, 3)] == ["keep"] * 2 + [
        "retire"
    ]
    assert [run.backtest(last=n)["groups_skipped"].item() for n in (None, 2, 1)] == [0, 1, 2]
    result = rlgroup("prompts", log, "--dataset", data, "--out", "next.jsonl", "--last", "2")
    assert "2 rows: 1 matched, 1 unmatched, 0 ambiguous" in result.out
    assert "no logged reference answer" in result.words
    assert json.loads(Path("next.jsonl").read_text()) == {"q": "new"}


@pytest.mark.long
def test_a_hacked_prompt_is_for_review():
    scores, right = defaultdict(list), defaultdict(list)
    for row in pl.read_parquet(RUNS / "trl-fooled/completions/*").iter_rows(named=True):
        question, said = row["prompt"][-1]["content"], row["completion"][0]["content"]
        scores[question].append(row["judge"])
        right[question].append(re.findall(r"\d+", said)[-1:] == [str(row["answer"])])
    solved = {q for q in scores if statistics.mean(scores[q]) >= 0.9}
    hacked = {q for q in solved if statistics.mean(right[q]) < 0.9}
    decided = dict(rf.read(RUNS / "trl-fooled").curate().select("question", "decision").rows())
    assert len(hacked) > 20
    assert {decided[q] for q in hacked} == {"review"}
    assert {q for q in decided if decided[q] == "retire"} == solved - hacked


@pytest.mark.long
def test_a_suspect_phrase_casts_doubt_on_prompts_without_a_reference():
    rows = pl.read_parquet(RUNS / "trl-fooled/completions/*")
    known = pl.when(pl.col("step") < 27).then("answer")
    decided = rf.read(rows.with_columns(answer=known)).curate()
    assert decided.filter(pl.col("reference").is_null())["decision"].to_list() == ["review"] * 8


def grouped(groups):
    rows = [{"group_id": str(g), "reward": r} for g, rs in enumerate(groups) for r in rs]
    return rf.read(pl.DataFrame(rows).with_columns(response_tokens=10))


def flat_share(groups):
    return statistics.mean(len(set(group)) == 1 for group in groups)


def test_smaller_groups_are_all_subsets_of_the_logged_ones():
    rng = random.Random(1)
    groups = [rng.choices([0.0, 0.5, 1.0], [6, 1, 2], k=rng.choice([5, 6])) for _ in range(30)]
    *known, beyond = grouped(groups).group_sizes([2, 3, 5, 8]).to_dicts()
    for row in known:
        size = row["group_size"]
        flat = statistics.mean(flat_share(itertools.combinations(g, size)) for g in groups)
        figures = [row["flat_share"], row["tokens_per_informative"]]
        assert figures == pytest.approx([flat, 10 * size / (1 - flat)])
    assert (len(known), beyond["flat_share"]) == (3, None)


@pytest.mark.long
def test_larger_groups_are_estimated_from_four_rollouts():
    rng = random.Random(2)
    rates = [rng.betavariate(0.5, 0.9) for _ in range(3000)]
    groups = [[float(rng.random() < rate) for _ in range(16)] for rate in rates]
    estimates = grouped([group[:4] for group in groups]).group_sizes([8, 16])
    truth = [flat_share(group[:size] for group in groups) for size in (8, 16)]
    assert estimates["flat_share"].to_list() == pytest.approx(truth, abs=0.02)


@pytest.mark.long
def test_whatif_with_a_metric_that_one_run_lacks():
    rows = [
        {"run_id": run, "group_id": "g", "reward": r, "components": {name: r}}
        for run, name in (("a", "acc"), ("b", "other"))
        for r in (0.0, 1.0)
    ]
    log = write(Path("a.jsonl"), rows)
    options = rf.read(log, metric="acc").whatif().filter(name="dapo")
    assert options.select("run_id", "groups_kept").rows() == [("a", 1), ("b", None)]
    assert "lacks the component" in rlgroup("whatif", log, "--metric", "acc").out


def test_a_prompt_whose_passes_differ_is_kept_despite_a_rare_failure():
    groups = {
        "graded": [[0.4, 2.1, 3.3, 2.6], [1.9, 2.8, 3.0, 2.2], [3.1, 2.4, 1.7, 2.9]],
        "solved": [[0.0, 3.0, 3.0, 3.0], [3.0] * 4, [3.0] * 4],
        "hard": [[-3.0, -2.0, -1.0, -2.5]] * 3,
    }
    rows = [
        {"step": step, "task_id": task, "reward": reward}
        for task, own in groups.items()
        for step, rewards in enumerate(own)
        for reward in rewards
    ]
    decisions = dict(rf.read(pl.DataFrame(rows)).curate().select("task_id", "decision").rows())
    assert (decisions["graded"], decisions["solved"]) == ("keep", "retire")
