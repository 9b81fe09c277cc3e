"""Further trainers and evaluation tools: their synthetic samples, and the traps of each format."""

import json
import shutil
import statistics
import struct
import zipfile
import zlib
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from logs import ROOT, flagged, read_lines, rlgroup, write

import rlgroup_frames as rf

MORE = ROOT / "tests/data/more-samples"
MANIFEST = {entry["path"]: entry for entry in read_lines(MORE / "manifest.jsonl")}
# Each sample's run, and the warnings that its data deserve.
SAMPLES = {
    "areal/trial0": ("trial0", set()),
    "harbor/jobs/job-1": ("job-1", {"missing-reward"}),
    "inspect/eval": ("sums/mockllm/model/JVor82", set()),
    "inspect/json": ("sums/mockllm/model/JVor82", set()),
    "open-instruct/rollouts": ("sums__1__1700000000", set()),
    "openpipe-art/sums": ("toy", set()),
    "rllm/exp": ("exp", set()),
    "roll/rollout_dump": ("roll", set()),
    "tau2-bench/folder": ("folder", {"missing-reward"}),
    "tau2-bench/single": ("single", {"missing-reward"}),
    "tinker-cookbook/run": ("run", set()),
}
EVAL = next((MORE / "inspect/eval").iterdir())
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CHAT = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "2"},
    {"role": "assistant", "content": "It is 2."},
]


def load(pattern):
    return json.loads(min(MORE.glob(pattern)).read_text(encoding="utf-8"))


def save(path, document):
    return write(Path(path), [json.dumps(document, indent=2)])


def rollouts(path, **settings):
    run = rf.read(path, **settings)
    assert run.rejects.collect().is_empty()
    return run.rollouts.collect()


def stored(path):
    """The rollouts after one more audit into the same store."""
    rf.audit(path, out="store", report=False)
    return rollouts("store")


def assert_is_the_chat(path):
    run = rf.read(path)
    assert run.messages.collect()["role"].to_list() == ["user", "assistant", "tool", "assistant"]
    assert run.tool_calls.collect().select("tool", "result").rows() == [("add", "2")]


@pytest.mark.parametrize("path", SAMPLES)
def test_each_sample_gives_its_figures_once_and_no_false_alarm(path):
    truth, (name, deserved) = MANIFEST[path], SAMPLES[path]
    audit = rf.audit(MORE / path, out="store")
    assert {check for check, severity in flagged(audit).items() if severity != "info"} <= deserved
    rf.audit(MORE / path, out="store", report=False)
    run = rf.read("store")
    rows = run.rollouts.collect()
    assert run.sql("select run_id, format from runs").rows() == [(name, path.partition("/")[0])]
    assert len(rows) == truth["rows"]
    assert len(run.groups.collect()) == truth["groups"]
    assert rows["step"].drop_nulls().n_unique() == truth["steps"]
    assert rows["reward"].mean() == pytest.approx(truth["mean_reward"])
    assert run.rejects.collect().is_empty()
    if not path.startswith(("tinker", "open-instruct")):
        assert rows["prompt"].str.contains("What is").all()
        assert rows["response"].str.contains(r"\d").all()
    if path.startswith(("inspect", "open-instruct", "rllm", "roll")):
        assert rows["reference"].str.contains(r"^\d+$").all(ignore_nulls=False)


@pytest.mark.parametrize(
    ("path", "name", "scale"),
    [
        ("areal/trial0", "areal/grpo", lambda rewards: statistics.stdev(rewards) + 1e-5),
        ("roll/rollout_dump", "roll/grpo", lambda rewards: statistics.stdev(rewards) + 1e-6),
        ("openpipe-art/sums", "art/grpo", lambda rewards: statistics.pstdev(rewards) + 1e-6),
        ("rllm/exp", "rllm/grpo", lambda rewards: statistics.pstdev(rewards) + 1e-6),
        ("tinker-cookbook/run", "tinker/grpo", lambda _: 1),
        ("open-instruct/rollouts", "open-instruct/centered", lambda _: 1),
    ],
)
def test_each_trainer_has_its_estimator(path, name, scale):
    rows = rf.read(MORE / path).advantages.collect()
    assert set(rows["estimator"]) == {name}
    for group in rows.partition_by("split", "step", "group_id"):
        rewards = group["reward"].to_list()
        expected = [(reward - statistics.mean(rewards)) / scale(rewards) for reward in rewards]
        assert group["advantage"].to_list() == pytest.approx(expected, abs=1e-9)


def test_home_made_tables_with_some_of_the_same_fields_stay_tables():
    shared = [
        {"group_idx": 0, "traj_idx": 0},
        {"group_index": 0, "messages": CHAT, "metadata": {}, "metrics": {}},
        {"episode_id": "a:0", "training_step": 1},
        {"task_id": 1, "sample_idx": 0, "seqlen": 9},
        {"global_step": 1, "trajectory_data": "{}", "sampling_params": "{}"},
        {"prompt_idx": 0, "sample_idx": 0, "prompt_tokens": 3, "response_tokens": 4},
        {"eval": {"task": "sums", "model": "toy"}, "epoch": 1},
        {"task_name": "a", "trial_name": "b"},
        {"id": 1, "task_id": 1, "trial": 0, "termination_reason": "stop"},
    ]
    for n, fields in enumerate(shared):
        folder = Path(f"logs/exp__seed00{n}")
        save(folder / "config.json", {"seed": n})
        write(folder / "a.jsonl", [{"prompt": f"p{n}", "response": "r", "reward": 1} | fields])
    assert rf.read("logs").sql("select format from runs")["format"].to_list() == ["table"] * 9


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


def art(path, **fields):
    blank = dict.fromkeys(["metrics", "metadata", "tools", "logs", "messages"])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame([blank | {"group_index": 0, "reward": 1.0} | fields]).write_parquet(path)


def test_art_is_found_in_its_hidden_folder_and_in_its_first_format():
    flat = [
        {"content": None, "tool_call_id": None}
        | message
        | {"tool_calls": json.dumps([CALL]) if "tool_calls" in message else None}
        for message in CHAT
    ]
    art("home/.art/sums/models/toy/trajectories/train/0007.parquet", messages=flat)
    assert_is_the_chat("home")
    for split in ("val", "held_out"):
        art(f"home/.art/sums/models/toy/trajectories/{split}/0007.parquet", messages=flat)
    assert sorted(rollouts("home").select("run_id", "split", "step", "group_id").rows()) == [
        ("toy", "train", 7, "0"),
        ("toy", "validation", 7, "0"),
        ("toy", "validation", 7, "held_out/0"),
    ]


def test_art_exchanges_become_one_conversation():
    calls = [
        {"request": {"messages": CHAT[:n]}, "response": {"choices": [{"message": CHAT[n]}]}}
        for n in (1, 3)
    ]
    whole = json.dumps({"exchanges": {"chat_completions": calls}})
    art("toy/trajectories/train/0001.parquet", trajectory_index=0, trajectory_json=whole)
    assert_is_the_chat("toy")


def test_rllm_has_a_rollout_per_trajectory_and_a_group_per_agent():
    episode = load("rllm/exp/episodes/*/episode_*")
    for n in range(2):
        turn = {"observation": f"Judge answer {n}", "model_response": "Good", "reward": n}
        agents = [*episode["trajectories"], {"name": "judge", "reward": None, "steps": [turn]}]
        both = episode | {"episode_id": f"t:{n}", "trajectories": agents}
        save(f"exp/episodes/val_step_1_epoch_0/episode_{n}.json", both)
    rows = rollouts("exp")
    assert rows.select("split", "group_id", "reward").rows() == [
        ("validation", "t:solver", 1.25),
        ("validation", "t:judge", 0),
        ("validation", "t:solver", 1.25),
        ("validation", "t:judge", 1),
    ]
    assert rows["prompt_key"].n_unique() == 2


def test_unnamed_rllm_trajectories_group_by_place_and_equal_episodes_are_no_copies():
    episode = load("rllm/exp/episodes/*/episode_*")
    unnamed = episode["trajectories"][0] | {"name": "default_traj_name"}
    for n in range(3):
        save(f"exp/{n}.json", episode | {"episode_id": f"t:{n}", "trajectories": [unnamed] * 2})
    assert rollouts("exp")["group_id"].value_counts()["count"].to_list() == [3, 3]


def test_rllm_turns_that_repeat_the_history_count_once():
    agent = {"name": "a", "reward": 1, "steps": [{"chat_completions": CHAT[:n]} for n in (2, 4)]}
    save("episode.json", load("rllm/exp/episodes/*/episode_*") | {"trajectories": [agent]})
    assert_is_the_chat("episode.json")


def test_areal_prompts_are_cut_again_and_a_restart_makes_a_new_group():
    row, asked = (
        read_lines(MORE / "areal/trial0/rollout/0/0.jsonl")[0],
        "Add.<|im_start|>assistant\n",
    )
    group = [
        row | {"sample_idx": n, "prompt": asked + start, "completion": " 2<|im_end|>"}
        for n, start in enumerate(["It is", "It makes"])
    ]
    path = write(Path("trial/eval-rollout/5/0.jsonl"), group)
    assert len(stored("trial")) == 2
    write(path, group, "a")
    rows = stored("trial")
    assert rows["group_id"].to_list() == ["0", "0", "0.2", "0.2"]
    assert rows["response"].to_list() == ["It is 2", "It makes 2"] * 2
    same = rows.select("run_id", "split", "step", "prompt", "policy_version").unique()
    assert same.rows() == [("trial", "validation", 5, asked, None)]


def test_roll_keeps_datasets_with_equal_or_missing_ids_apart():
    columns = load("roll/rollout_dump/*")
    columns |= {"id": ["1"] * 8 + [""] * 8, "tag": ["a"] * 4 + ["b"] * 12}
    path = write(Path("rollout_dump_data.step_0.jsonl"), [columns])
    assert rollouts(path)["group_id"].value_counts()["count"].to_list() == [4] * 4


def roll_agentic(*episodes):
    """Each episode's last turn has its data, and the one before has none."""
    columns = {"trajectory_data": [], "messages": []}
    for n, (episode, reward) in enumerate(episodes):
        about = {"tag": "sums", "group_id": 0, "episode_id": episode, "seed": 9, "mode": "val"}
        data = {
            "trajectory_id": f"t{n}",
            "env_info": about,
            "reward_info": {"episode_reward": reward},
        }
        columns["trajectory_data"] += [None, json.dumps(data)]
        columns["messages"] += [None, json.dumps([CHAT])]
    size = 2 * len(episodes)
    columns |= {"exp_name": ["exp"] * size, "global_step": [3] * size}
    return write(Path("rollout_dump_data.step_3.jsonl"), [columns])


def test_roll_agentic_dumps():
    assert_is_the_chat(roll_agentic((0, 1)))
    rows = rollouts(roll_agentic((0, 1), (0, 0), (1, 0.5)))
    assert rows.select("split", "step", "group_id", "reward").rows() == [
        ("validation", 3, "sums_0_0_9", 1),
        ("validation", 3, "sums_0_0_9", 0),
        ("validation", 3, "sums_0_1_9", 0.5),
    ]


def test_open_instruct_runs_share_a_folder_and_shards_share_a_run():
    rows = read_lines(next(MORE.glob("open-instruct/rollouts/*_rollouts_*")))
    write(Path("all/a_rollouts_000000.jsonl"), rows[:16])
    write(Path("all/a_rollouts_000001.jsonl"), rows[16:])
    write(Path("all/b_rollouts_000000.jsonl"), rows[:16])
    found = rollouts("all")
    assert dict(found["run_id"].value_counts().rows()) == {"a": 48, "b": 16}
    own = found.filter(run_id="a")
    assert own["response_tokens"].to_list() == [len(row["response_tokens"]) for row in rows]
    assert own["prompt_key"].n_unique() == len({tuple(row["prompt_tokens"]) for row in rows})


def inspect_log(*samples):
    log = load("inspect/json/*")
    return log | {"samples": [log["samples"][0] | {"epoch": n} | s for n, s in enumerate(samples)]}


def test_inspect_scores():
    values = ["C", "P", "I", "N", True, 0.25, "yes", "a label", float("nan")]
    samples = [{"scores": {"match": {"value": value}}} for value in values]
    save("log.json", inspect_log(*samples, {"scores": None, "error": {"message": "down"}}))
    rows = rollouts("log.json")
    assert rows["reward"].to_list() == [1, 0.5, 0, 0, 1, 0.25, 1, None, None, None]
    assert rows["status"].to_list() == ["ok"] * 9 + ["error"]


def test_inspect_takes_its_first_scorer_and_weights_choose_another():
    judged = {"judge": {"value": {"style": 0.5}}}
    log = inspect_log({"scores": {"match": {"value": "C"}} | judged}, {"scores": judged})
    log["eval"]["scorers"].append({"name": "judge"})
    save("log.json", log)
    assert rollouts("log.json")["reward"].to_list() == [1, None]
    assert rollouts("log.json", reward_weights={"judge/style": 1})["reward"].to_list() == [0.5] * 2


def test_inspect_messages():
    call = {"id": "c1", "function": "add", "arguments": {"a": 1}}
    thought = [{"type": "reasoning", "reasoning": "Use the tool."}]
    messages = [CHAT[0], CHAT[1] | {"content": thought, "tool_calls": [call]}]
    messages += [CHAT[2] | {"content": "attachment://k"}, CHAT[3]]
    save("log.json", inspect_log({"messages": messages, "attachments": {"k": "2"}}))
    assert_is_the_chat("log.json")
    assert "Use the tool." in rollouts("log.json")["response"][0]


def zstd_zip(path, members):
    """A ZIP file whose members each hold two Zstandard frames."""
    body, index = b"", b""
    for name, document in members:
        plain, named = json.dumps(document).encode(), name.encode()
        packed = b"".join(pa.compress(p, "zstd", asbytes=True) for p in (plain[:9], plain[9:]))
        sizes = zlib.crc32(plain), len(packed), len(plain), len(named), 0
        about = struct.pack("<5H3I2H", 63, 0, 93, 0, 33, *sizes)
        index += b"PK\1\2\x3f\0" + about + struct.pack("<3H2I", 0, 0, 0, 0, len(body)) + named
        body += b"PK\3\4" + about + named + packed
    end = struct.pack("<4H2IH", 0, 0, len(members), len(members), len(index), len(body), 0)
    Path(path).write_bytes(body + index + b"PK\5\6" + end)


def test_an_unfinished_eval_archive_with_several_frames_and_a_sample_tried_again():
    log = inspect_log({"scores": {"match": {"value": "I"}}}, {"scores": {"match": {"value": "C"}}})
    members = [("_journal/start.json", {"eval": log["eval"]})]
    members += [("samples/a_epoch_1.json", sample) for sample in log["samples"]]
    zstd_zip("log.eval", members)
    assert stored("log.eval")["reward"].to_list() == [1]
    zstd_zip("log.eval", [*members, ("samples/a_epoch_2.json", log["samples"][0])])
    assert stored("log.eval")["reward"].to_list() == [1, 0]


def test_a_damaged_eval_archive_costs_only_the_damaged_sample():
    content, name = bytearray(EVAL.read_bytes()), "samples/sum-14-13_epoch_2.json"
    with zipfile.ZipFile(EVAL) as archive:
        content[archive.getinfo(name).header_offset + 300] ^= 255
    Path("log.eval").write_bytes(content)
    run = rf.read("log.eval")
    assert len(run.rollouts.collect()) == 11
    assert run.rejects.collect()["reason"].to_list() == [f"{name} is damaged"]
    Path("log.eval").write_bytes(content[:5000])
    assert "log.eval: a .eval file that is cut off or damaged" in rlgroup("audit", "log.eval").words


def test_an_inspect_log_and_its_conversion_count_once():
    for kind in ("eval", "json"):
        shutil.copytree(MORE / "inspect" / kind, "logs", dirs_exist_ok=True)
    assert len(rollouts("logs")) == 12


def trial(n, **fields):
    name = f"sum__T00000{n}"
    save(f"job/{name}/config.json", {"trial_name": name})
    result = load("harbor/jobs/job-1/*/result.json") | {"trial_name": name} | fields
    return save(f"job/{name}/result.json", result).parent


def atif(path, *steps, **fields):
    return save(path, {"schema_version": "ATIF-v1.8", "steps": steps} | fields)


def test_harbor_groups_by_agent_and_takes_a_reward_of_any_name():
    other = {"name": "toy-agent", "model_info": {"name": "other"}}
    late = {"exception_type": "AgentTimeoutError"}
    folder = trial(0, verifier_result={"rewards": {"passed": 1}})
    write(folder / "artifacts/data.jsonl", [{"prompt": "p", "response": "r", "reward": 5}])
    trial(1, verifier_result={"rewards": {"style": 1, "reward": 0.5}}, exception_info=late)
    write(trial(2, agent_info=other) / "agent/trajectory.json", ['{"steps": ['])
    save("job/result.json", {"n_total_trials": 3, "stats": {}, "trial_results": []})
    rows = rollouts("job")
    assert rows.select("reward", "status").rows() == [(1, "ok"), (0.5, "ok"), (0, "ok")]
    assert rows["group_id"].rle_id().to_list() == [0, 0, 1]
    assert "cut off" in json.loads(rows["extra"][2])["trajectory_error"]


def test_harbor_joins_stages_and_continued_trajectories():
    folder = trial(0, step_results=[{"step_name": "one"}, {"step_name": "two"}]) / "steps"
    asked = {"source": "user", "message": "Add."}
    call = {"tool_call_id": "c1", "function_name": "add", "arguments": {"a": 1}}
    acted = {
        "source": "agent",
        "tool_calls": [call],
        "observation": {"results": [{"content": "2"}]},
    }
    path = atif(folder / "one/agent/trajectory.json", asked, continued_trajectory_ref="next.json")
    atif(folder / "one/agent/next.json", asked | {"is_copied_context": True}, acted)
    atif(folder / "two/agent/trajectory.json", {"source": "agent", "message": "It is 2."})
    assert_is_the_chat("job")
    assert "has no reward; give its Harbor job's folder" in rlgroup("audit", path).words


def tau2(path, *simulations):
    results = load("tau2-bench/single/results.json")
    first = results["simulations"][0]
    own = [first | {"id": f"{path}{n}"} | one for n, one in enumerate(simulations)]
    return save(path, results | {"simulations": own})


def test_tau2_rewards_and_runs_in_one_folder():
    broken = {"termination_reason": "infrastructure_error", "reward_info": {"reward": 0.0}}
    tau2("data/simulations/a.json", broken, {"reward_info": {"reward": 0.9999999}})
    tau2("data/simulations/b.json", {"reward_info": {"reward": 0.0}})
    assert rollouts("data").select("run_id", "split", "reward", "status").rows() == [
        ("a", "validation", None, "error"),
        ("a", "validation", 1, "ok"),
        ("b", "validation", 0, "ok"),
    ]


def test_tau2_messages_and_ticks():
    calls = [{"id": "c1", "name": "add", "arguments": {"a": 1}, "requestor": "assistant"}]
    result = {"id": "c1", "role": "tool", "content": "2", "requestor": "assistant", "error": False}
    messages = [CHAT[0], CHAT[1] | {"tool_calls": calls}, result, CHAT[3]]
    assert_is_the_chat(tau2("text/results.json", {"messages": messages}))
    ticks = [{"user_chunk": {"content": said}} for said in ("Ad", "d.")]
    ticks += [{"agent_tool_calls": calls, "agent_tool_results": [result]}]
    ticks += [{"agent_chunk": {"content": said}} for said in ("It is", " 2.")]
    assert_is_the_chat(tau2("voice/results.json", {"messages": None, "ticks": ticks}))


def test_a_tau2_simulation_may_leave_out_its_empty_fields():
    simulation = load("tau2-bench/folder/simulations/*")
    del simulation["reward_info"], simulation["agent_cost"], simulation["ticks"]
    save("run/simulations/1.json", simulation)
    assert rollouts("run").select("run_id", "task_id", "reward").rows() == [("run", "0", None)]


def test_a_tau2_index_without_its_folder_still_gives_the_rewards():
    save("results.json", load("tau2-bench/folder/results.json"))
    assert rollouts("results.json")["reward"].mean() == pytest.approx(5 / 11)
