"""open-instruct's traces."""

from pathlib import Path

import pytest
from logs import read_lines, write
from sample_logs import MORE, rollouts


@pytest.mark.long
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
