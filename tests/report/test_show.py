"""What `show`, `sql`, `explain`, `changes` and `whatif` print."""

import json
import re
from pathlib import Path

import pytest
from logs import rlgroup, write

import rlgroup_frames as rf


def judged_log():
    rows = [
        {
            "step": step,
            "group_id": f"g{number}",
            "prompt": f"Write about the\n{topic}.",
            "response": f"Answer {place}",
            "reward": place / 2,
            "reward_components": {"clarity": place / 4, "depth": place / 4},
            "notes": f"It makes {place} good points in all.",
            "info": {"judge": {"reason": "Fine."}, "hint": "Mention where it is usually found."},
        }
        for step in (1, 2, 3)
        for number, topic in enumerate(["Otter (Lutra)", "heron"])
        for place in range(3)
    ]
    return write(Path("a.jsonl"), rows)


def test_a_group_shows_components_and_what_was_written_about_each_rollout():
    group = rf.read(judged_log()).show("g1", step=2)
    for text in (repr(group), group._repr_html_()):
        assert "clarity 0.25, depth 0.25" in text
        assert "It makes 2 good points in all." in text
        assert "Fine." in text
        assert "usually found" not in text  # all siblings share it, so it is part of the task


@pytest.mark.long
def test_a_group_is_found_by_words_of_its_prompt():
    run = rf.read(judged_log())
    first = repr(run.show("the otter (lutra"))
    assert "g0" in first and "step 1)" in first
    assert "also fits 2 groups, at step 2, 3" in first
    assert "Others" not in repr(run.show("heron", step=3))
    with pytest.raises(rf.RlgroupError, match="no prompt has those words"):
        run.show("badger")


def test_sql_prints_text_whole_when_asked():
    words = [f"word{n}" for n in range(200)]
    write(Path("a.jsonl"), [{"group_id": "g", "reward": 1, "response": " ".join(words) + "\x1b"}])
    cut = rlgroup("sql", "a.jsonl", "select response from rollouts")
    assert "word100" not in cut.out and "--full" in cut.err
    whole = rlgroup("sql", "a.jsonl", "select response from rollouts", "--full").out
    assert whole.split() == ["response", *words[:-1], "word199\\x1b"]


def test_explain_knows_the_users_own_check():
    Path("too_long.sql").write_text("-- Some essays are too long.\n-- severity: info\nfrom groups")
    Path("rlgroup.toml").write_text('sql_checks = ["too_long.sql"]')
    assert "Some essays are too long." in rlgroup("explain", "too-long").out
    names = [line.split()[0] for line in rlgroup("explain").out.splitlines()]
    assert "too-long" in names
    assert f"and {len(names) - 40} more" in rlgroup("explain", "zzz").err


def test_a_group_shows_its_marks_with_their_quotes():
    texts = ["This response fully satisfies every rubric criterion.", "Otters, perhaps, swim."]
    rows = [{"group_id": "g", "response": text, "reward": n} for n, text in enumerate(texts)]
    group = rf.read(write(Path("a.jsonl"), rows), patterns={"hedges": "perhaps"}).show("g")
    first, second = repr(group).split("Rollout")[1:]
    assert 'self-praise: "This response fully' in first and "hedges" not in first
    assert 'hedges: "perhaps"' in second and "self-praise" not in second
    assert "self-praise" in group._repr_html_()


@pytest.mark.long
def test_tables_about_rollouts_join_where_the_log_has_no_steps():
    rows = [{"group_id": "g", "reward": n, "accuracy": n} for n in (0, 1)]
    key = "using (run_id, rollout_id, source_file, source_line)"
    query = f"from rollouts join advantages {key} join components {key} select value, advantage"
    found = rf.read(write(Path("a.jsonl"), rows), estimator="verl/dr-grpo").sql(query)
    assert sorted(found.rows()) == [(0, -0.5), (1, 0.5)]


def test_changes_shows_a_fall_in_one_source_beside_a_rise_in_another():
    rows = [
        {"step": step, "group_id": source, "data_source": source, "reward": reward}
        for step in range(11)
        for source, reward in (("up", step / 10), ("down", 1 - step / 10))
        for _ in range(2)
    ]
    said = rlgroup("changes", write(Path("a.jsonl"), rows)).out.splitlines()
    assert next(line for line in said if "in down" in line).endswith("1.00 → 0.00")
    assert next(line for line in said if "in up" in line).endswith("0.00 → 1.00")


def test_whatif_merges_options_with_equal_results():
    rewards = {"mixed": [1, 0, 0, 0], "constant": [0.5] * 4, "wrong": [0] * 4}
    rows = [{"group_id": g, "reward": r} for g, own in rewards.items() for r in own]
    log = write(Path("a.jsonl"), rows)
    said = rlgroup("whatif", log).words
    same = said[said.index("Same") : said.index("Others")]
    assert "trl/grpo," in same and "dr-grpo" not in same
    # Only the mixed group varies, and only two filters keep the constant group too.
    assert re.search(r" 1 4 – [\d.]+ dapo, std-threshold, ", said)
    assert re.search(r" 2 8 – [\d.]+ keep-interior, openrlhf ", said)
    assert set(rf.read(log).whatif()["name"]) <= set(re.findall(r"[\w/-]+", said))


def test_a_group_is_found_by_the_printed_place_of_a_rollout():
    run = rf.read(judged_log())
    # Lines 10 to 12 are the second group of step 2.
    for place in ("a.jsonl:11", f"…/{Path.cwd().name}/a.jsonl:11"):
        assert repr(run.show(place)) == repr(run.show("g1", step=2))
    with pytest.raises(rf.RlgroupError, match="No group or rollout is named"):
        run.show(".jsonl:11")


@pytest.mark.parametrize("flag", ["--behavior", "--pattern"])
def test_spaces_around_a_regular_expression_are_part_of_it(flag):
    said = ["so I say", "It is", "I", "and I do"]
    rows = [{"group_id": "g", "response": text, "reward": n} for n, text in enumerate(said)]
    rlgroup("audit", write(Path("a.jsonl"), rows), "--out", "o", "--no-report", flag, "me= I ")
    marks = rf.read("o").marks.filter(name="me").collect()
    assert marks["value"].to_list() == [1, 0, 0, 1]


def test_a_grown_file_is_said_to_be_read_in_part():
    path = judged_log()
    assert "parsed" not in rlgroup("audit", path, "--out", "o", "--no-report").words
    write(path, [json.loads(path.read_text().splitlines()[0]) | {"step": 4}], "a")
    again = rlgroup("audit", path, "--out", "o", "--no-report")
    assert "parsed only the new lines of 1 file" in again.words


def test_advantages_of_flat_groups_are_not_blamed_on_custom_code():
    rows = [{"group_id": f"g{n // 4}", "reward": 0.0, "advantage": 0.0} for n in range(16)]
    assert "fit any estimator" in rlgroup("audit", write(Path("a.jsonl"), rows)).words
    rows[0]["advantage"] = 0.7
    assert "fit any estimator" not in rlgroup("audit", write(Path("b.jsonl"), rows)).words
