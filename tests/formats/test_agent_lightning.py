"""Agent Lightning's events, against the answers of its real server and trainer."""

import json
import random
from collections import Counter
from pathlib import Path

import polars as pl
import pytest
from logs import SAMPLES, call, first_is_quick, read_lines, reward, write
from transforms.test_vectors import vectors

import rlgroup_frames as rf

CASES = vectors("triplets")
ANSWERED = [case for case in CASES if case["kept"] != "raises"]


def calls_among(case, indices):
    return [n for n in indices if case["events"][n]["event_type"] == "model_request"]


def seqs(frame):
    return frame.select("rollout_id", "seq").rows_by_key("rollout_id", named=False)


def expected(cases, field):
    return {c["id"]: [(n,) for n in calls] for c in cases if (calls := calls_among(c, c[field]))}


def of(cases, frame):
    return frame.filter(pl.col("rollout_id").is_in([case["id"] for case in cases]))


@pytest.fixture(scope="module", params=first_is_quick(["interleaved", "archive", "document"]))
def run(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "events.jsonl"
    own = {
        c["id"]: [e | {"rollout_id": c["id"], "attempt_id": "0"} for e in c["events"]]
        for c in CASES
    }
    if request.param == "archive":
        return rf.read(
            write(path, [{"rollout": {"rollout_id": k}, "events": v} for k, v in own.items()])
        )
    order = [name for name, events in own.items() for _ in events]
    random.Random(0).shuffle(order)
    events = [own[name].pop(0) for name in order]
    return rf.read(
        write(path, events if request.param == "interleaved" else [json.dumps(events, indent=1)])
    )


def test_dedup_matches_the_server(run, engine):
    for survivors in (engine("triplets", run.requests.collect()), run.triplets.collect()):
        kept = of(ANSWERED, survivors)
        assert seqs(kept) == expected(ANSWERED, "kept")
        assert seqs(kept.filter("trainable")) == expected(ANSWERED, "bridge_kept")


def test_rewards_match_the_bridge(run):
    rewards = dict(run.rollouts.select("rollout_id", "reward").collect().iter_rows())
    assert [rewards.get(c["id"]) for c in ANSWERED] == [c["final_reward"] for c in ANSWERED]


def test_what_makes_the_server_raise_loads_whole(run):
    raising = [case for case in CASES if case["kept"] == "raises"]
    everything = [case | {"all": range(len(case["events"]))} for case in raising]
    assert seqs(of(raising, run.requests.collect())) == expected(everything, "all") != {}
    assert run.rejects.collect().is_empty()


@pytest.mark.long
def test_the_loss_under_the_faulty_dedup_matches_the_old_server():
    cases = [case for case in ANSWERED if case["kept_before_fix"] != "raises"]
    events = [e | {"rollout_id": c["id"], "attempt_id": "0"} for c in cases for e in c["events"]]
    lost = sum(len(set(case["kept"]) - set(case["kept_before_fix"])) for case in cases)
    findings = rf.audit(write(Path("events.jsonl"), events)).findings
    assert (
        f"would have lost {lost} calls" in findings.filter(name="invalid-token-ids")["message"][0]
    )


def test_saved_responses_give_the_trainers_groups_and_triplets():
    run, key = (
        rf.read(SAMPLES / "agent_lightning"),
        read_lines(SAMPLES / "agent_lightning/bridge.jsonl"),
    )
    rows = run.rollouts.collect().rows_by_key("rollout_id", named=True, unique=True)
    trainable = Counter(run.triplets.filter("trainable").collect()["rollout_id"])
    assert len(rows) == 48
    for row in key:
        name = row["rollout_id"]
        assert (rows[name]["reward"], trainable[name]) == (row["final_reward"], row["n_triplets"])
    pairs = {(row["trainer_data_id"], rows[row["rollout_id"]]["group_id"]) for row in key}
    assert len(pairs) == len(dict(pairs)) == len({ours for _, ours in pairs}) == 12


def test_the_key_does_not_depend_on_spacing_or_on_the_previous_call():
    events = [
        call([1, 2]),
        call([1, 2, 3]),
        call([1, 23]),
        call([1, 23, 1.5]),
        call([1, 2, 3], rollout="s"),
    ]
    write(
        Path("a.jsonl"),
        [*events, json.dumps(call([1, 2, 3], rollout="t"), separators=(",", ":")) + "\n"],
    )
    rows = rf.read("a.jsonl").requests.collect()
    assert (
        rows["prompt_key"].rank("dense").to_list().count(rows["prompt_key"].rank("dense")[1]) == 3
    )
    assert rows["prompt_tokens"].to_list() == [2, 3, 2, None, 3, 3]


@pytest.mark.parametrize("value", first_is_quick(["1.0", True, None]))
def test_only_a_number_in_the_last_reward_event_counts(value):
    write(Path("a.jsonl"), [call([1]), reward(0.5), reward(value)])
    assert rf.read("a.jsonl").rollouts.collect()["reward"].to_list() == [None]
