"""`messages`, and what counts as the policy's own text."""

import json
from pathlib import Path

import duckdb
import polars as pl
import pytest
from logs import SAMPLES, call, first_is_quick, reward, write

import rlgroup_frames as rf

CALL = {"id": "c1", "function": {"name": "add", "arguments": '{"a": 2}'}}
CHAT = [
    {"role": "system", "content": "Be brief ✓"},
    {"role": "user", "content": "2 + 2?"},
    {"role": "assistant", "content": "Adding.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "a very long answer: 4"},
    {"role": "assistant", "content": "4"},
]
ROLES = ["system", "user", "assistant", "tool", "assistant"]


def messages(source, **options):
    """From both engines, which must agree."""
    run = rf.read(source, **options)
    found = run.messages.collect()
    assert run.sql("from messages").equals(found)
    return found


def test_a_chat_is_split_into_its_messages():
    log = write(Path("a.jsonl"), [{"messages": CHAT, "reward": 1}])
    found = messages(log)
    assert found.select("position", "role", "in_prompt").rows() == [
        (n, role, n < 2) for n, role in enumerate(ROLES)
    ]
    assert [text.split("\n")[0] for text in found["text"]] == [m["content"] for m in CHAT]
    written = len("Adding.") + len("add") + len('{"a": 2}') + len("4")
    assert rf.read(log).rollouts.collect()["response_chars"].item() == written


def test_without_text_roles_and_lengths_remain():
    found = messages(write(Path("a.jsonl"), [{"messages": CHAT, "reward": 1}]), no_text=True)
    assert (found["role"].to_list(), found["chars"][1], found["text"].count()) == (ROLES, 6, 0)


def test_an_agents_calls_are_one_conversation():
    def asked(n, ids):
        event = call(ids, request={"messages": CHAT[:n]})
        event["data"]["response"]["choices"][0]["message"] = CHAT[n]
        return event

    found = messages(write(Path("events.jsonl"), [asked(2, [1]), asked(4, [1, 9, 2]), reward(1)]))
    assert found["role"].to_list() == ROLES
    assert [text.split("\n")[0] for text in found["text"]] == [m["content"] for m in CHAT]


@pytest.mark.long
def test_the_store_holds_each_message_once():
    rf.audit(write(Path("a.jsonl"), [{"messages": CHAT, "reward": 1}]), out="o", report=False)
    files = {p.stat().st_ino: p.read_bytes() for p in Path("o").rglob("*") if p.is_file()}
    tables = [pl.read_parquet(data).write_json() for data in files.values() if data[:4] == b"PAR1"]
    assert sum(text.count("a very long answer") for text in tables) == 1


def test_results_are_cut_out_of_the_rollouts_in_every_engine():
    results = ["✓ 4", "", None]
    chats = [[*CHAT[:3], CHAT[3] | {"content": text}][: 3 + (text is not None)] for text in results]
    log = write(Path("a.jsonl"), [{"messages": chat, "reward": 1} for chat in chats])
    rf.audit(log, out="o", report=False, select=["flat-groups"])
    run = rf.read("o")
    calls = run.tool_calls.collect()
    assert calls["result"].to_list() == results
    assert run.sql("from tool_calls").equals(calls)
    with duckdb.connect() as connection:
        connection.execute(Path("o/init.sql").read_text())
        assert connection.sql("from tool_calls").pl().equals(calls)


@pytest.mark.parametrize(
    "sample", first_is_quick(["verifiers", "agent_lightning", "prime_rl", "nemo_rl/validation"])
)
def test_every_rollout_of_a_chat_format_has_a_prompt_and_the_policy(sample):
    rollouts = rf.read(SAMPLES / sample).rollouts.filter(pl.col("response_chars") > 0).collect()
    spoken = (
        messages(SAMPLES / sample)
        .group_by("rollout_id")
        .agg(both=pl.col("in_prompt").any() & (pl.col("role") == "assistant").any())
    )
    assert set(spoken.filter("both")["rollout_id"]) >= set(rollouts["rollout_id"]) != set()


@pytest.mark.long
def test_tau_bench_has_the_messages_of_its_file(corpus):
    (path,) = (corpus / "tau_bench").rglob("*.json*")
    logged = [m for episode in json.loads(path.read_bytes()) for m in episode["traj"]]
    assert messages(path)["role"].to_list() == [m["role"] for m in logged]
    own = [m for m in logged if m["role"] == "assistant"]
    calls = [c["function"] for m in own for c in m.get("tool_calls") or []]
    written = sum(len(m["content"] or "") for m in own)
    written += sum(len(c["name"]) + len(c["arguments"]) for c in calls)
    assert rf.read(path).rollouts.collect()["response_chars"].sum() == written
