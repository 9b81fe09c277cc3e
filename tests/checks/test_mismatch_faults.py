"""Faults in the logged values themselves, and whose fault a finding says they are. Synthetic."""

import json
from pathlib import Path

import polars as pl
import pytest
from logs import rlgroup
from measures.test_mismatch_causes import LATE, audit, simulate

import rlgroup_frames as rf

SAMPLER, TRAINER, VALUE = pl.col("sampler_logprobs"), pl.col("trainer_logprobs"), pl.element()


def finding(found, name="logprob-mismatch"):
    return found.findings.filter(name=name).row(0, named=True)


def shorten(side, since):
    return pl.when(pl.col("step") >= since).then(side.list.head(30)).otherwise(side)


def test_unequal_lists_warn_and_are_said_to_be_left_out():
    rows = simulate().with_columns(shorten(TRAINER, 6), loss_mask=[1] * 32)
    found, shown = finding(audit(rows)), rf.inspect_tokens(rows)
    assert (found["severity"], found["count"], found["total"]) == ("warning", 24, 64)
    assert found["onset_step"] == 6
    for text in (found["message"], shown.left_out):
        assert "24 rollouts from step 6 on" in text
        assert "the trainer's list is shorter by 2 tokens" in text
    assert "Left out" in repr(shown)
    assert "Nothing needs fixing" not in shown.advice


@pytest.mark.long
def test_a_log_with_only_unequal_lists_is_not_skipped():
    rows = simulate().with_columns(shorten(SAMPLER, 1), loss_mask=[1] * 32)
    found = finding(audit(rows))
    assert (found["status"], found["count"]) == ("flagged", 64)
    with pytest.raises(rf.RlgroupError, match="the sampler's list is shorter by 2 tokens"):
        rf.inspect_tokens(rows)


@pytest.mark.long
@pytest.mark.parametrize(
    ("wrong", "words"),
    [(-VALUE, "Negated"), (VALUE.exp(), "like probabilities"), (VALUE + 12, "logits")],
)
def test_values_above_zero_are_no_placeholders(wrong, words):
    found = audit(simulate().with_columns(SAMPLER.list.eval(wrong)))
    assert set(found.evidence("logprob-mismatch")["cause"]) == {"unknown"}
    assert finding(found)["message"].startswith("The sampler's values cannot be log-probabilities")
    assert words in finding(found)["message"]


@pytest.mark.long
@pytest.mark.parametrize(("value", "words"), [(-9999, "-9999"), (1, "1"), (-1e30, "-10000 or")])
def test_a_repeated_impossible_value_is_a_placeholder(value, words):
    rows = simulate().to_dicts()
    for n in range(5):
        rows[8 * n]["sampler_logprobs"][4] = float(value)
    found = finding(audit(pl.DataFrame(rows)))
    assert (found["count"], found["severity"]) == (5, "warning")
    assert f"a placeholder of {words} " in found["message"]
    assert "e+3" not in found["message"]


@pytest.mark.long
def test_the_direction_is_that_of_the_error():
    rows = simulate().to_dicts()
    rows[0]["sampler_logprobs"][4] = -9999.0
    shown = rf.inspect_tokens(pl.DataFrame(rows))
    assert "100% of the error is in tokens where the trainer's value is higher" in shown.finding
    assert "rlgroup tokens" not in shown.advice
    assert "e+3" not in repr(shown)


@pytest.mark.long
def test_a_gap_in_validation_is_no_fault_of_training():
    held_out = simulate("colder", seed=1).with_columns(split=pl.lit("validation"))
    rows = pl.concat([simulate().with_columns(split=pl.lit("train")), held_out])
    found = finding(audit(rows))
    assert (found["severity"], found["message"][:18]) == ("info", "In validation only")
    causes = [rf.inspect_tokens(rows, split=split).cause for split in (None, "validation")]
    assert causes == ["precision", "temperature"]


@pytest.mark.long
def test_each_run_keeps_its_cause_and_options_are_spelled_for_the_caller():
    faults = {"b": simulate("late"), "c": simulate("zeros", LATE)}
    rows = pl.concat(own.with_columns(run_id=pl.lit(name)) for name, own in faults.items())
    found = finding(audit(rows))
    assert found["message"].startswith("b: The trainer's log-probabilities are shifted")
    assert found["message"].endswith("a lead of its own: c.")
    assert found["action"].startswith("For b: ")
    with pytest.raises(rf.RlgroupError, match="`run_id=`: b, c"):
        rf.inspect_tokens(rows)
    rows.write_ndjson("runs.jsonl")
    assert "--run: b, c" in rlgroup("tokens", "runs.jsonl").err


def test_a_tools_tokens_in_the_loss_are_one_lead():
    Path("nemo").mkdir()
    for (step,), rows in simulate("zeros").group_by("step"):
        records = [
            {
                "idx": n,
                "content": [["question", f"answer {n}"]],
                "rewards": [row["reward"]],
                "input_lengths": [34],
                "token_ids": [[600, 700 + step, *row["token_ids"]]],
                "token_loss_mask": [[0, 0] + [1] * 32],
                "sample_loss_mask": [1.0],
                "advantages": [[0.0] * 34],
                "generation_logprobs": [[0, 0, *row["sampler_logprobs"]]],
                "prev_logprobs": [[0, -3, *row["trainer_logprobs"]]],
            }
            for n, row in enumerate(rows.to_dicts())
        ]
        Path(f"nemo/train_data_step{step}.jsonl").write_text("\n".join(map(json.dumps, records)))
    found = rf.audit("nemo", select=["logprob-mismatch", "loss-on-tool-output"], report=False)
    assert found.leads["check"].to_list() == ["loss-on-tool-output"]


def test_counts_agree_with_what_they_are_counted_among():
    rows = {
        "step": [1] * 4 + [2] * 8,
        "split": ["train"] * 8 + ["validation"] * 4,
        "group_id": "g",
        "reward": [None] * 3 + [0, 1, 0] * 3,
        "masked": [True] * 2 + [False] * 10,
        "finish_reason": "length",
        "token_ids": [[1, 2]] * 12,
        "loss_mask": [[1, 1]] * 12,
    }
    checks = ["missing-reward", "truncated-responses", "loss-on-prompt"]
    found = rf.audit(pl.DataFrame(rows), select=checks)
    missing, cut_off, skipped = (finding(found, name) for name in checks)
    assert (missing["count"], missing["total"]) == (1, 10)
    assert "masked, 2 of them without a reward" in missing["message"]
    assert cut_off["message"].startswith("In 2 training steps and 1 validation step,")
    assert "does not say which tokens are the prompt's" in skipped["message"]
