"""Inspect's logs."""

import json
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
from logs import rlgroup
from sample_logs import CHAT, MORE, assert_is_the_chat, load, rollouts, save, stored

import rlgroup_frames as rf

EVAL = next((MORE / "inspect/eval").iterdir())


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


@pytest.mark.long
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


@pytest.mark.long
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


@pytest.mark.long
def test_an_inspect_log_and_its_conversion_count_once():
    for kind in ("eval", "json"):
        shutil.copytree(MORE / "inspect" / kind, "logs", dirs_exist_ok=True)
    assert len(rollouts("logs")) == 12
