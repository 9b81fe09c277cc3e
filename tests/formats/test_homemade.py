"""Users' own logs and odd tables, read with no flags. All of them are synthetic."""

import json
import re
import shlex
from pathlib import Path

import pytest
from logs import first_is_quick, rlgroup, table, write

import rlgroup_frames as rf

FAULTS = Path(__file__).parent.parent / "data" / "faults"
EXPECTED = json.loads((FAULTS / "homemade" / "expected.json").read_text())


def read(rows, name="log.jsonl", **settings):
    write(Path("logs", name), rows)
    return rf.read("logs", **settings)


def sizes(run):
    return sorted(run.groups.collect()["n_rollouts"])


def repr_of(run):
    return " ".join(repr(run).split())


def suggested_flags(run):
    return dict(re.findall(r"--column (\w+)=(\w+)", repr_of(run)))


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


@pytest.mark.parametrize("name", first_is_quick(EXPECTED))
def test_each_home_made_log_gives_its_figures(name):
    truth, run = EXPECTED[name], rf.read(FAULTS / "homemade" / name)
    rows = run.rollouts.collect()
    assert (len(rows), rows["run_id"].n_unique()) == (truth["rollouts"], truth["runs"])
    assert sorted(rows["step"].drop_nulls().unique()) == truth["steps"]
    assert len(sizes(run)) == truth["groups"]
    assert rows["reward"].mean() == pytest.approx(truth["mean_reward"])
    if checks := [*truth.get("flagged", ()), *truth.get("not_flagged", ())]:
        found = rf.audit(run, select=checks).findings.filter(status="flagged")
        assert dict(found.select("name", "count").rows()) == truth.get("flagged", {})


@pytest.mark.long
def test_the_further_public_logs_give_their_figures(corpus):
    for name, truth in json.loads((corpus / "more" / "expected.json").read_text()).items():
        run = rf.read(corpus / "more" / name)
        assert sizes(run) == sorted(
            int(size) for size, n in truth["group_sizes"].items() for _ in range(n)
        )
        assert run.rollouts.collect()["reward"].mean() == pytest.approx(truth["mean_reward"], 1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "groups"),
    [
        ("json-several-lists/a.json", [4] * 5),
        ("wrapper-fields-dropped/a.jsonl", [4] * 6),
        ("wrapper-fields-dropped/b.jsonl", [4] * 2),
        ("group-record-lists/a.jsonl", [2] * 2),
        ("splits-merged/a.jsonl", [2] * 4),
        ("csv-task-named-sum/a.csv", [2] * 4),
    ],
)
def test_odd_tables_keep_their_groups(file, groups):
    run = rf.read(FAULTS / "tables" / file)
    assert sizes(run) == groups
    if file.startswith("group-record"):
        assert [prompt[-1] for prompt in run.rollouts.collect()["prompt"]] == list("qqrr")


def test_lists_of_unequal_length_are_rejected():
    with pytest.raises(rf.RlgroupError, match="line 1: advantages has 2 items for 3 rewards"):
        rf.read(FAULTS / "tables" / "group-record-lists" / "b.jsonl")


@pytest.mark.long
def test_thousands_are_read_as_the_file_writes_its_other_numbers():
    folder = FAULTS / "tables" / "csv-thousands"
    assert rf.read(folder / "a.csv").rollouts.collect()["reward"].to_list() == [
        1250,
        980,
        2000,
        750,
    ]
    assert rf.read(folder / "b.csv").rollouts.collect()["step"].to_list() == [999, 999, 1000, 1000]
    lines = ["task;reward;response_length\n", "a;0,5;1.200\n", "a;1,250;1\u00a0300\n"]
    rows = read(lines, "a.csv").rollouts.collect()
    assert rows.select("reward", "response_tokens").rows() == [(0.5, 1200), (1.25, 1300)]


def scores(delimiter, *cells):
    lines = [f"task{delimiter}score\n", *(f'a{delimiter}"{cell}"\n' for cell in cells)]
    return read(lines, "a.csv").rollouts.collect()["reward"].to_list()


@pytest.mark.long
@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["2.500", "2.500"], [2.5, 2.5]),
        (";", ["2.500", "0.125"], [2.5, 0.125]),
        (";", ["2,500", "2,500"], [2.5, 2.5]),
        (";", ["1.250,5", "1.250.000"], [1250.5, 1250000]),
        (";", ["1 250,5", "2\u00a0000"], [1250.5, 2000]),
        ("\t", ["2.500", "1"], [2.5, 1]),
        (",", ["2,500", "0,125"], [2.5, 0.125]),
        (",", ["2,500", "0.5"], [2500, 0.5]),
    ],
)
def test_three_decimals_are_not_taken_for_thousands(delimiter, cells, expected):
    assert scores(delimiter, *cells) == expected


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        (";", ["0,5", "2.500"]),
        (";", ["980", "2.500"]),
        (",", ["1", "2,500"]),
        ("\t", ["1", "2,500"]),
    ],
)
def test_an_ambiguous_number_stops_the_audit(delimiter, cells):
    with pytest.raises(rf.RlgroupError, match=r"a\.csv, line 3: score is 2.500, where the sep"):
        scores(delimiter, *cells)


def test_the_hint_for_weights_survives_a_shell():
    rows = [{"prompt": "p", "style; score": n % 2, "it's a bonus": 2} for n in range(4)]
    with pytest.raises(rf.RlgroupError) as error:
        read(rows)
    flags = shlex.split(re.search(r"as in (.*)\. If", str(error.value))[1])
    assert flags == ["--column", "reward=none", "--reward-weights", "style; score=1,it's a bonus=1"]


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *(f"tracebacks/{path.name}" for path in sorted((FAULTS / "tables/tracebacks").iterdir())),
        "report-abort",
        "compressed-parquet-memory",
    ],
)
def test_extreme_values_give_a_report_or_a_clear_error(name):
    result = rlgroup("audit", FAULTS / "tables" / name, "--out", "out")
    assert Path("out/report.html").exists() or (result.status == 2 and name in result.err)
    assert "\x1b[32m" not in result.out


@pytest.mark.long
def test_a_tool_that_writes_more_is_no_length_drift():
    audit = rf.audit(FAULTS / "tables" / "tool-output-length", select=["length-drift"])
    assert audit.findings["status"].to_list() == ["passed"]


@pytest.mark.long
def test_versions_and_padded_advantages():
    rows = table(groups=1, policy_version=[40, 41], advantages=[0, 0, 0.5, 0.5])
    found = read(rows).rollouts.collect()
    assert found.select("policy_version", "logged_advantage").unique().rows() == [(40, 0.5)]


@pytest.mark.parametrize("examples_vary", first_is_quick([False, True]))
def test_few_shot_examples_stay_in_the_prompt(examples_vary):
    rows = [
        {"messages": chat(f"{g * examples_vary} + 1?", "one", f"Q{g}", f"A{n}"), "reward": n % 2}
        for g in range(3)
        for n in range(4)
    ]
    run = read(rows)
    assert sizes(run) == [4, 4, 4]
    assert set(run.rollouts.collect()["response_chars"]) == {2}


@pytest.mark.long
def test_the_turns_of_a_dialogue_are_no_examples():
    rows = [
        {"messages": chat(f"Q{g}", f"try {n}", "again", "done"), "reward": n % 2}
        for g in range(3)
        for n in range(4)
    ]
    assert set(read(rows).rollouts.collect()["n_turns"]) == {2}


@pytest.mark.long
def test_step_folders_of_two_runs_stay_apart():
    for folder in ("qwen-7b_step_5", "qwen-7b_step_10", "qwen-14b_step_5"):
        write(Path("logs", folder, "out.jsonl"), [{"prompt": folder, "reward": 1}])
    rows = rf.read("logs").rollouts.collect()
    assert sorted(rows.select("run_id", "step").rows()) == [
        ("qwen-14b_out", 5),
        ("qwen-7b_out", 5),
        ("qwen-7b_out", 10),
    ]


@pytest.mark.long
def test_every_guess_is_shown_and_can_be_overridden():
    folder = FAULTS / "homemade" / "numbered-files"
    assert "step from the path" in repr(rf.read(folder))
    columns = {"step": "none", "run_id": r"path:(\d)\.jsonl", "split": "text:eval"}
    rows = rf.read(folder, columns=columns).rollouts.collect()
    assert sorted(rows.select("run_id", "split", "step").unique().rows()) == [
        (run, "validation", None) for run in "123"
    ]
    whole = rf.audit(FAULTS / "homemade" / "sampled-rows", sampled=False, select=["flat-groups"])
    assert whole.findings["status"].to_list() == ["flagged"]


@pytest.mark.long
def test_the_advice_for_a_reward_in_parts_gives_their_sum():
    rows = [{"prompt": "q", "rewards": {"acc": n % 2, "format": 0.5}} for n in range(4)]
    write(Path("log.jsonl"), rows)
    advice = rlgroup("audit", "log.jsonl").err.partition("as in ")[2].partition(". Otherwise")[0]
    result = json.loads(rlgroup("audit", "log.jsonl", *advice.split(), "--json").out)
    assert result["runs"][0]["reward_mean"] == 1


def test_a_batch_in_one_record_has_a_group_for_each_prompt():
    record = {"step": 1, "prompts": ["a", "b"], "responses": [["x", "y"], ["z", "w"]]}
    assert sizes(read([record | {"rewards": [[0, 1], [1, 1]]}])) == [2, 2]


@pytest.mark.long
def test_a_wrapper_with_a_mean_reward_is_no_rollout():
    rollouts = [{"response": "x", "reward": 0}, {"response": "y", "reward": 1}]
    run = read([{"prompt": p, "reward": 0.5, "rollouts": rollouts} for p in "ab"])
    assert run.rollouts.collect()["reward"].to_list() == [0, 1, 0, 1]


def test_a_summary_file_is_no_run():
    write(Path("logs/summary.json"), [{"task": "gsm8k", "accuracy": 0.5}])
    assert sizes(read(table())) == [4] * 4


@pytest.mark.long
def test_a_list_beside_the_rollouts_has_an_item_for_each():
    rollouts = [{"response": "x", "reward": 0}, {"response": "y", "reward": 1}]
    run = read([{"prompt": "p", "rollouts": rollouts, "advantages": [-0.5, 0.5]}])
    assert run.rollouts.collect()["logged_advantage"].to_list() == [-0.5, 0.5]


def test_the_rewards_of_turns_are_not_taken_for_the_rollouts():
    rows = [{"query": "q", "history": {"rewards": [1]}, "summary": {"max_reward": 1}}]
    with pytest.raises(rf.RlgroupError, match=r"no reward field.*summary\.max_reward"):
        read(rows)


@pytest.mark.long
def test_links_in_a_folder_are_followed():
    write(Path("disk/a/step_1.jsonl"), table())
    write(Path("disk/b/log.jsonl"), table(groups=2))
    Path("logs").mkdir()
    Path("logs/step_1.jsonl").symlink_to(Path("disk/a/step_1.jsonl").absolute())
    Path("logs/b").symlink_to(Path("disk/b").absolute())
    Path("logs/gone.jsonl").symlink_to("nowhere")
    assert sizes(rf.read("logs")) == [4] * 6


def bare(**fields):
    """Four groups of four, known by their prompts alone."""
    return [
        {"prompt": row["prompt"], "response": f"{n} {fields}", "reward": row["reward"], **fields}
        for n, row in enumerate(table())
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train/step_1", "test/step_1"], [("logs", "train", 1), ("logs", "validation", 1)]),
        (["train_step_1", "test_step_1"], [("logs", "train", 1), ("logs", "validation", 1)]),
        (["test/step_1"], [("test", None, 1)]),
        (["Train/step_1", "Test/step_1"], [("logs", "train", 1), ("logs", "validation", 1)]),
        (["step_1/train", "step_1/test"], [("logs", "train", 1), ("logs", "validation", 1)]),
        (["iter1_9f2c41ab", "iter2_de0c77fe"], [("logs", None, 1), ("logs", None, 2)]),
        (["out_step1_9f2c41ab", "out_step2_de0c77fe"], [("logs", None, 1), ("logs", None, 2)]),
        (
            ["step1_rank0_12345678-aaaa-4bcd-8e0f-0123456789ab", "step2_rank0_fe12dc"],
            [("logs", None, 1), ("logs", None, 2)],
        ),
        (
            ["step1_seed_111111", "step1_seed_222222"],
            [("seed_111111", None, 1), ("seed_222222", None, 1)],
        ),
    ],
)
def test_what_paths_say_of_runs_and_splits(names, expected):
    for name in names:
        write(Path("logs", f"{name}.jsonl"), bare(note=name))
    assert rf.read("logs").steps.select("run_id", "split", "step").collect().rows() == expected


@pytest.mark.parametrize("field", first_is_quick(["run", "iteration"]))
def test_a_counter_within_each_prompt_is_no_run_or_step(field):
    assert sizes(read([row | {field: n % 4} for n, row in enumerate(bare())])) == [4] * 4
    assert sizes(read(bare(**{field: 0}) + bare(**{field: 1}))) == [4] * 8


def test_rewards_that_may_be_by_turn_are_asked_about():
    rows = [{"task_id": "t", "rewards": [0] * n + [n % 2]} for n in (1, 2, 3, 4)]
    with pytest.raises(rf.RlgroupError, match=r"reward=rewards\.-1"):
        read(rows)
    last = read(rows, columns={"reward": "rewards.-1"})
    assert last.rollouts.collect()["reward"].to_list() == [1, 0, 1, 0]
    assert sizes(read(rows, columns={"reward": "rewards"})) == [2, 3, 4, 5]


@pytest.mark.long
def test_fields_under_unknown_names_are_suggested_and_not_taken():
    rows = [
        {
            "tick": n // 16,
            "sample_no": n % 4,
            "area_topic": "ab"[n // 4 % 2],
            "verdict_text": "It is ok",
        }
        | {"prompt": f"Q{n // 4}", "policy_said": f"I say {n}", "score": n % 2}
        for n in range(64)
    ]
    run = read(rows)
    flags = suggested_flags(run)
    assert flags == {"response": "policy_said", "step": "tick", "data_source": "area_topic"}
    assert run.rollouts.collect()["response"].count() == 0
    assert suggested_flags(rf.read("logs", columns=flags)) == {}
    numbered = [row | {"problem_no": n // 4} for n, row in enumerate(bare())]
    assert suggested_flags(read(numbered)) == {}


@pytest.mark.long
@pytest.mark.parametrize(("step", "response"), [("update", "candidate"), ("timestep", "reply_zh")])
def test_suggestions_skip_fields_that_only_look_right(step, response):
    rows = [
        {"worker": n // 8, "start_time": n // 8, "lap": n // 32, step: n // 16}
        | {"judge_notes": f"A long opinion on rollout {n}", response: f"答案是{n}"}
        | {"prompt": f"Q{n // 4}", "score": n % 2}
        for n in range(64)
    ]
    flags = suggested_flags(read(rows))
    assert flags == {"response": response, "step": step}


@pytest.mark.long
def test_files_with_random_names_get_a_note_whose_flag_joins_them():
    for step, name in enumerate(["tmpqwe", "tmpasd", "tmpzxc"]):
        write(Path("logs", f"{name}.jsonl"), bare(step=step))
    assert "join them with --column run_id=text:NAME" in repr_of(rf.read("logs"))
    assert "join them" not in repr_of(rf.read("logs", columns={"run_id": "text:one"}))


@pytest.mark.long
def test_an_iteration_beside_whole_groups_is_the_step():
    rows = [{"iteration": n % 3, "prompt": f"Q{n // 3}", "rewards": [0, 1, 1]} for n in range(12)]
    assert read(rows).steps.collect()["step"].to_list() == [0, 1, 2]


def test_several_rewards_for_one_response_are_asked_about():
    rows = [{"prompt": "Q", "response": f"A{n}", "rewards": [0, 0, n % 2]} for n in range(4)]
    with pytest.raises(rf.RlgroupError, match=r"one response.*reward=rewards\.-1"):
        read(rows)


@pytest.mark.parametrize("holder", first_is_quick(["meta", "extra", "example"]))
def test_a_target_is_found_among_the_details_of_a_task(holder):
    run = read([row | {holder: {"target": 700 + n // 4}} for n, row in enumerate(bare())])
    assert set(run.rollouts.collect()["reference"]) == {"700", "701", "702", "703"}
