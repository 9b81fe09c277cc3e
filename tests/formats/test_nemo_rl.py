"""NeMo RL's dumps."""

import json
from pathlib import Path

import pytest
from logs import nemo, only, write
from sample_logs import FAULTS, rollouts, sizes

from rlgroup_frames._formats.trainers import nemo_arrays, nemo_rl


def test_nemo_rl_sample_ids_name_the_groups():
    assert sizes(rollouts(FAULTS / "nemo-rl-single-controller")) == {4: 18}


@pytest.mark.long
def test_no_length_limit_is_guessed_where_nothing_was_cut():
    found = only("truncated-responses", FAULTS / "nemo-rl-single-controller")
    assert found["status"] != "flagged"


def dump(*changes):
    """A row for each change, with two prompt tokens and three sampled ones."""
    rows = [nemo([1, 2], 1.0) | {name: [v] for name, v in change.items()} for change in changes]
    return write(Path("train_data_step1.jsonl"), rows)


def test_log_probabilities_of_zero_throughout_are_placeholders():
    rows = rollouts(dump({"prev_logprobs": [0.0] * 5}, {"generation_logprobs": [0.0] * 5}, {}))
    assert rows["logprob_error"].to_list() == [None, None, 1.0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("advantages", "logged", "override"),
    [
        ([0.8, 0.8, -5.0, -5.0, -5.0], 0.8, -5.0),
        ([0.0, 0.0, -5.0, -5.0, -5.0], 0.0, -5.0),
        # A masked prompt, and values for each token.
        ([0.0, 0.0, -1.0, -1.0, -1.0], -1.0, None),
        ([0.1, 0.2, 0.3, 0.4, 0.5], 0.3, None),
    ],
)
def test_a_penalty_does_not_replace_the_groups_advantage(advantages, logged, override):
    row = rollouts(dump({"advantages": advantages})).row(0, named=True)
    assert row["logged_advantage"] == logged
    assert json.loads(row["extra"] or "{}").get("advantage_override") == override


def test_the_fast_path_takes_rows_whose_prompt_and_padding_are_scored():
    row = nemo([1, 2], 1.0) | {"prev_logprobs": [[0.0, -6.05, -1.5, -1e-07, -9.25]]}
    row |= {"token_loss_mask": [[0, 0, 1, 1, 0]]}
    arrays = nemo_arrays.read_raw_arrays(nemo_rl.NemoRl.decoder.decode(json.dumps(row)))
    assert arrays.trainer.tolist() == [-1.5, -1e-07]
