"""OpenPipe ART's trajectories."""

import json
from pathlib import Path

import polars as pl
import pytest
from sample_logs import (
    CALL,
    CHAT,
    assert_is_the_chat,
    rollouts,
)


def art(path, **fields):
    blank = dict.fromkeys(["metrics", "metadata", "tools", "logs", "messages"])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame([blank | {"group_index": 0, "reward": 1.0} | fields]).write_parquet(path)


@pytest.mark.long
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
