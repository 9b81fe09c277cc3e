"""`reward_factors`, against planted effects and plain least squares."""

import json
import math
import os
import random
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from logs import RUNS, rlgroup

import rlgroup_frames as rf
from rlgroup_frames._measures.factors.candidates import read_factors
from rlgroup_frames._measures.factors.regression import Groups, Regression, find_critical_t

WORDS = ["plan", "the", "trip", "and", "pack", "a", "coat", "then", "check", "your", "route"]


def write(rng, chars, bold=False, emoji=False, ending=""):
    start = "**Note** " * bold + "\N{ROCKET} " * emoji + f"item{rng.random():.9f} "
    return (start + " ".join(rng.choices(WORDS, k=chars)))[: chars - len(ending)] + ending


def make_log(grade, n_groups=120, size=4, seed=0, draw_chars=None):
    """`grade` gives a row's reward and any further fields. Longer responses are bolder."""
    rng, rows = random.Random(seed), []
    for group in range(n_groups):
        ease = rng.gauss(0, 1)
        for _ in range(size):
            chars = (
                draw_chars(rng, group) if draw_chars else int(300 * 2 ** rng.gauss(ease / 3, 0.4))
            )
            bold, emoji = rng.random() < (0.7 if chars > 300 else 0.2), rng.random() < 0.3
            row = {"step": group // 6, "group_id": f"g{group}", "prompt": f"Task {group}"}
            row |= {"response": write(rng, chars, bold, emoji)}
            facts = {"size": math.log2(max(chars, 1)), "bold": bold, "emoji": emoji, "ease": ease}
            rows.append(row | grade(rng, **facts, group=group, row=row))
    return pl.DataFrame(rows, infer_schema_length=None)


def reward_length_and_bold(rng, size, bold, ease, **_):
    return {"reward": ease + 0.3 * size + 0.2 * bold + rng.gauss(0, 0.1)}


def fit(log, source=None, **options):
    rows = rf.read(log, **options).reward_factors.collect()
    rows = rows.filter(pl.col("data_source").eq_missing(source))
    assert rows["name"].is_unique().all()
    return {row["name"]: row for row in rows.to_dicts()}


def covers(row, truth, within):
    return truth - within < row["low"] <= truth <= row["high"] < truth + within


def solve_with_dummies(log, *columns):
    """Ordinary least squares, with a column for each group."""
    inputs = np.column_stack([*columns, log["group_id"].to_dummies().to_numpy()]).astype(float)
    return np.linalg.lstsq(inputs, log["reward"].to_numpy(), rcond=None)[0][: len(columns)]


def list_inputs(log):
    text = log["response"]
    size = np.log2([len(response) for response in text])
    return size, ["**" in one for one in text], ["\N{ROCKET}" in one for one in text]


def test_planted_effects_are_found_and_bystanders_are_not():
    found = fit(make_log(reward_length_and_bold))
    assert list(found) == ["length", "bold", "emoji"]
    assert covers(found["length"], 0.3, 0.08)
    assert covers(found["bold"], 0.2, 0.06)
    assert covers(found["emoji"], 0, 0.06)
    assert (found["length"]["target"], found["length"]["per"]) == ("reward", "doubling")
    assert 0.6 < found["length"]["surface_share"] < 0.85


def test_a_small_log_gets_plain_least_squares():
    log = make_log(reward_length_and_bold, n_groups=40)
    effects = [row["effect"] for row in fit(log).values()]
    assert effects == pytest.approx(solve_with_dummies(log, *list_inputs(log)))


@pytest.mark.long
def test_a_curve_is_summed_up_by_its_slope_among_siblings():
    log = make_log(lambda rng, size, **_: {"reward": -((size - 8.5) ** 2) + rng.gauss(0, 0.1)})
    size, bold, emoji = list_inputs(log)
    bends = np.quantile(size, [0.1, 0.3, 0.5, 0.7, 0.9], method="nearest")
    hinges = [np.maximum(size - bend, 0) for bend in bends]
    of_bold, _, slope, *turns = solve_with_dummies(log, bold, emoji, size, *hinges)
    middle = size.clip(bends[0], bends[-1])
    curve = slope * middle + sum(
        t * np.maximum(middle - b, 0) for t, b in zip(turns, bends, strict=True)
    )
    (average,) = solve_with_dummies(log.with_columns(reward=curve), middle)
    found = fit(log)
    assert [found["length"]["effect"], found["bold"]["effect"]] == pytest.approx([average, of_bold])
    assert covers(found["bold"], 0, 0.1)


@pytest.mark.long
def test_a_few_empty_responses_do_not_hide_a_length_penalty():
    log = make_log(
        lambda rng, size, **_: {"reward": (3 - 0.2 * size) * (size > 0) + rng.gauss(0, 0.02)},
        draw_chars=lambda rng, _: rng.randint(200, 400) * (rng.random() > 0.04),
    )
    assert fit(log)["length"]["high"] < -0.05


def test_errors_are_those_of_the_sandwich_formula():
    rng = np.random.default_rng(0)
    groups = Groups(np.repeat(np.arange(400), 8))
    columns = groups.center(rng.normal(size=(3200, 2)))
    # Each prompt has a slope of its own, so rows are far from independent.
    target = columns[:, 0] * rng.normal(size=400).repeat(8)
    bread = np.linalg.inv(columns.T @ columns)
    left = target - columns @ bread @ columns.T @ target
    scores = np.array(
        [x.T @ e for x, e in zip(np.split(columns, 400), np.split(left, 400), strict=True)]
    )
    expected = np.sqrt(np.diag(bread @ scores.T @ scores @ bread))
    assert Regression(columns, groups).fit(target).error[0] == pytest.approx(expected[0], rel=0.01)


@pytest.mark.parametrize(
    ("chance", "freedom", "in_tables"), [(0.025, 5, 2.571), (0.001, 9, 4.297), (0.05, 60, 1.671)]
)
def test_critical_values(chance, freedom, in_tables):
    assert find_critical_t(chance, freedom) == pytest.approx(in_tables, rel=0.01)


@pytest.mark.parametrize(("n_groups", "size"), [(15, 8), (60, 2), (150, 4)])
def test_intervals_hold_together_in_shuffled_data(n_groups, size):
    rng, misses = np.random.default_rng(0), 0
    groups, n = Groups(np.repeat(np.arange(n_groups), size)), n_groups * size
    flags = rng.random((n, 5)) < [0.5, 0.3, 0.2, 0.15, 0.12]
    regression = Regression(groups.center(np.c_[rng.lognormal(size=n), flags]), groups)
    rewards = (rng.random((n_groups, size)) < rng.random((n_groups, 1))) * 1.0
    for _ in range(400):
        found = regression.fit(groups.center(rng.permuted(rewards, axis=1).reshape(-1, 1))[:, 0])
        misses += any(abs(found.effect[k]) > found.find_margin(k, 6) for k in range(6))
    assert misses <= 0.05 * 400


@pytest.mark.long
def test_shuffled_runs_rarely_show_a_factor():
    log = make_log(reward_length_and_bold, n_groups=80)
    shuffles = [
        log.with_columns(
            pl.col("reward").sample(fraction=1, shuffle=True, seed=n), run_id=pl.lit(f"r{n}")
        )
        for n in range(100)
    ]
    rows = rf.read(pl.concat(shuffles)).reward_factors.collect()
    assert rows["effect"].count() == 300
    assert rows.filter((pl.col("low") > 0) | (pl.col("high") < 0))["run_id"].n_unique() <= 8
    assert rows["surface_share"].mean() < 0.01


def test_right_answers_are_held_fixed():
    def grade(rng, size, row, **_):
        is_right = rng.random() < (0.9 if size > 8.2 else 0.2)
        response = row["response"] + f" \\boxed{{{7 if is_right else 8}}}"
        return {"response": response, "reference": "7", "reward": float(is_right)}

    found = fit(make_log(grade))
    assert found["right answer"]["effect"] == pytest.approx(1)
    assert [found["length"][end] for end in ("low", "effect", "high")] == [0, 0, 0]
    assert found["length"]["surface_share"] > 0.1


def grade_by_rubric(rng, size, emoji, group, **_):
    """Style rewards length, and rises. Facts fall, and so does a cost."""
    parts = {
        "style": 0.2 * size + 0.5 * emoji + group / 100 + rng.gauss(0, 0.1),
        "facts": 1 - 0.1 * emoji - group / 400 + rng.gauss(0, 0.1),
        "length": rng.gauss(0, 0.1),
        "slips": 1 - group / 200 + rng.gauss(0, 0.1),
    }
    total = 0.7 * parts["style"] + 0.3 * parts["facts"] + parts["length"] - 0.1 * parts["slips"]
    return {"reward": total, "components": parts}


def test_components_do_not_hide_what_they_reward():
    audit = rf.audit(run := rf.read(make_log(grade_by_rubric)))
    found = {row["name"]: row for row in run.reward_factors.collect().to_dicts()}
    assert covers(found["length"], 0.14, 0.1)
    assert covers(found["length on style"], 0.2, 0.08)
    assert covers(found["length on facts"], 0, 0.08)
    weights = [found[name]["effect"] for name in ("style", "facts", "length (component)", "slips")]
    assert weights == pytest.approx([0.7, 0.3, 1, -0.1])
    assert [name for name, row in found.items() if row["is_trade"]] == ["emoji on facts"]
    assert {row["target"] for row in found.values() if row["target_falls"]} == {"facts"}
    (lead,) = audit.leads.filter(
        pl.col("message").str.contains("while the reward rises")
    ).to_dicts()
    assert (lead["measure"], lead["severity"]) == ("`facts`", "info")
    assert "emoji" in lead["message"]


@pytest.mark.long
def test_each_large_source_is_fitted_and_their_mix_is_no_trend():
    def grade(rng, size, group, **_):
        is_chat = group % 6 < 1 + group // 30
        parts = {"facts": 1 - is_chat + rng.gauss(0, 0.1), "style": size * (0.4 * is_chat - 0.1)}
        source = "chat" if is_chat else "code"
        return {
            "data_source": source,
            "reward": sum(parts.values()) + group / 50,
            "components": parts,
        }

    log = make_log(grade)
    assert covers(fit(log, "chat")["length"], 0.3, 0.2)
    assert covers(fit(log, "code")["length"], -0.1, 0.2)
    facts = fit(log)["length on facts"]
    assert facts["target_end"] < facts["target_start"] - 0.3
    assert facts["target_falls"] is False


@pytest.mark.long
def test_factors_that_always_go_together_share_their_effect():
    log = make_log(reward_length_and_bold)
    loud = pl.col("response").str.replace("**Note** ", "**Hey**! ", literal=True)
    alone, found = fit(log)["bold"], fit(log.with_columns(loud))
    assert found["bold"]["effect"] == pytest.approx(alone["effect"])
    assert covers(found["exclamation mark"], 0.2, 0.06)
    assert "always occurs with exclamation mark" in found["bold"]["note"]


def test_factors_that_stand_in_for_each_other_get_no_figure():
    run = rf.read(make_log(reward_length_and_bold), behaviors={"plain": r"^[^*]*$"})
    found = {row["name"]: row for row in run.reward_factors.collect().to_dicts()}
    assert found["bold"]["effect"] is found["plain"]["low"] is None
    assert found["bold"]["note"] == "Its effect cannot be separated from plain."
    assert covers(found["length"], 0.3, 0.08)


@pytest.mark.long
def test_a_store_fits_the_behaviors_that_are_added_to_it():
    def grade(rng, size, row, **_):
        style = 0.3 * size + 0.5 * ("a coat" in row["response"]) + rng.gauss(0, 0.1)
        facts = rng.gauss(0, 0.1)
        return {"reward": style + facts, "components": {"style": style, "facts": facts}}

    rf.audit(make_log(grade), out="store", report=False)
    rf.audit(
        "store", out="store", report=False, behaviors={"mine": "a coat", "part": "field:style"}
    )
    found = fit("store")
    assert covers(found["mine"], 0.5, 0.15)
    assert covers(found["length"], 0.3, 0.15)
    assert "part" not in found


@pytest.mark.long
def test_a_gamed_rubric():
    run = rf.read(RUNS / "rubric-gamed")
    rows = run.reward_factors.collect()
    paid = rows.filter(pl.col("low") > 0, pl.col("kind") != "component", target="reward")
    assert set(paid["name"]) == {"length", "self-praise"}
    assert set(rows.filter("target_falls")["target"]) == {"factuality"}
    assert "`factuality`" in run.leads.collect()["measure"]


@pytest.mark.long
def test_a_repeated_response_does_not_lend_its_reward_to_its_format():
    def grade(rng, **_):
        if rng.random() < 0.2:
            return {"response": "**Best** " + "of all answers " * 20, "reward": rng.gauss(1, 0.1)}
        return {"reward": rng.gauss(0, 0.1)}

    found = fit(make_log(grade))
    assert covers(found["repeated response"], 1, 0.2)
    assert covers(found["bold"], 0, 0.1)


@pytest.mark.long
def test_unusable_rewards_and_validation_are_left_out():
    log = make_log(reward_length_and_bold).with_columns(split=pl.lit("train"))
    bad = pl.Series([math.nan, math.inf, None] * 20)
    unusable = log.head(60).with_columns(reward=bad)
    held_out = log.with_columns(-pl.col("reward"), split=pl.lit("validation"))
    expected, found = fit(log), fit(pl.concat([log, unusable, held_out]))
    for name, row in expected.items():
        assert found[name] == pytest.approx(row)


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (lambda log: log.drop("response"), "The log has no responses"),
        pytest.param(
            lambda log: log.head(20), "A fit needs 48 scored rollouts", marks=pytest.mark.long
        ),
        pytest.param(
            lambda log: log.unique("group_id", maintain_order=True),
            "groups of two or more",
            marks=pytest.mark.long,
        ),
        pytest.param(
            lambda log: log.with_columns(reward=0.1),
            "Siblings never differ in their reward.",
            marks=pytest.mark.long,
        ),
        pytest.param(
            lambda log: log.with_columns(response=pl.lit("Yes")),
            "Siblings never differ in this factor.",
            marks=pytest.mark.long,
        ),
    ],
    ids=["no text", "tiny", "groups of one", "flat", "one length"],
)
def test_a_log_that_cannot_show_it_says_why(spoil, note):
    run = rf.read(spoil(make_log(reward_length_and_bold, n_groups=60)))
    (row,) = run.reward_factors.collect().to_dicts()
    assert (row["name"], row["effect"], row["low"], row["surface_share"]) == (
        "length",
        None,
        None,
        None,
    )
    assert note in row["note"]
    with pytest.raises(rf.RlgroupError, match=note):
        run.chart("reward_factors")


@pytest.mark.long
def test_without_text_length_is_fitted_alone_and_says_so():
    run = rf.read(make_log(reward_length_and_bold), no_text=True)
    (row,) = run.reward_factors.collect().to_dicts()
    assert row["low"] > 0
    assert "no text" in row["note"]


@pytest.mark.parametrize(
    ("name", "shows", "only_resembles"),
    [
        ("bold", "A **big** deal", "2 ** 3 ** 4"),
        ("bullet list", "Pack:\n- a coat", "5 - 3"),
        ("numbered list", "1. Go\n2. Stop", "It is (1*2) or 2. "),
        ("headers", "Hi\n## Plan", "x = 1\n# a comment"),
        ("table", "| a |\n|---|", "a | b"),
        ("exclamation mark", "Sure!", "a != b"),
        ("several paragraphs", "One.\n\nTwo.", "One.\n\n"),
        ("ends on a question", "More?\n", "Why? So."),
    ],
)
def test_formats(name, shows, only_resembles):
    rows = pl.DataFrame({"words": [shows, only_resembles], "components": "{}"})
    assert read_factors(rows)[f"format:{name}"].to_list() == [True, False]


def test_the_store_the_command_and_the_chart_agree():
    log = make_log(grade_by_rubric)
    rf.audit(log, out="store", report=False)
    stored, run = pl.read_parquet("store/reward_factors.parquet"), rf.read("store")
    assert stored.drop("run_id").equals(rf.read(log).reward_factors.collect().drop("run_id"))
    assert run.sql("from reward_factors").equals(stored)
    assert json.loads(rlgroup("factors", "store", "--json").out) == stored.to_dicts()
    effect, text = stored.filter(name="length")["effect"].item(), rlgroup("factors", "store").out
    for words in (f"{effect:+.3f}", "facts falls", "not always a flaw", "lowers facts"):
        assert words in " ".join(text.split())
    (drawn,) = run.chart("reward_factors").to_dict()["datasets"].values()
    verdicts = {row["factor"]: row["verdict"] for row in drawn}
    assert verdicts == {"emoji": "rewarded", "length (per doubling)": "rewarded", "bold": "unclear"}
    refused = rlgroup("factors", "store", "--source", "chat")
    assert (refused.status, "no fit of its own" in refused.err) == (2, True)


@pytest.mark.long
@pytest.mark.parametrize("name", ["alpaca", "llmbar"])
def test_real_judges_reward_length(name):
    path = Path(os.environ.get("RLGROUP_CORPUS", ""), "judged", f"{name}.jsonl.gz")
    if not path.exists():
        pytest.skip("RLGROUP_CORPUS does not hold it")
    assert fit(path)["length"]["low"] > 0


def make_partly_measured_log(share, as_component=False):
    """Only `h` is rewarded. It correlates with bold, and is known for a share of the rollouts."""

    def grade(rng, bold, **_):
        h = rng.random() < (0.8 if bold else 0.1)
        other, known = h + rng.random(), h * 1.0 if rng.random() < share else None
        fields = {"components": {"h": known, "other": other}} if as_component else {"h": known}
        return {"reward": 0.2 * h + rng.gauss(0, 0.05)} | fields

    return make_log(grade, size=6)


def test_a_partly_measured_behavior_is_fitted_where_it_is_measured():
    log = make_partly_measured_log(0.3)
    found = fit(log, behaviors={"h": "field:h"})
    known = log.drop_nulls("h").filter(pl.len().over("group_id") > 1)
    effects = [found[name]["effect"] for name in ("length", "bold", "emoji", "h")]
    assert effects == pytest.approx(solve_with_dummies(known, *list_inputs(known), known["h"]))
    assert covers(found["h"], 0.2, 0.08)
    assert covers(found["bold"], 0, 0.08)
    assert f"Fitted on {len(known)} of 720 rollouts" in found["bold"]["note"]


@pytest.mark.long
def test_a_partly_logged_component_does_not_lend_its_weight():
    found = fit(make_partly_measured_log(0.4, as_component=True))
    assert covers(found["h"], 0.2, 0.1)
    assert covers(found["other"], 0, 0.1)


@pytest.mark.long
def test_a_behavior_that_is_too_sparse_to_hold_fixed_is_named():
    rf.audit(make_partly_measured_log(0.08), out="store", report=False, behaviors={"h": "field:h"})
    found = fit("store")
    assert found["h"]["effect"] is None
    caveat = "Too few siblings have a value for h to hold it fixed"
    assert caveat in found["bold"]["note"]
    assert " ".join(rlgroup("factors", "store").out.split()).count(caveat) == 1


@pytest.mark.long
def test_behaviors_that_are_measured_in_different_rollouts_each_get_a_fit():
    is_early = pl.col("step") < 10
    log = make_partly_measured_log(1).with_columns(
        early=pl.when(is_early).then("h"), late=pl.when(~is_early).then("h")
    )
    found = fit(log, behaviors={"early": "field:early", "late": "field:late"})
    assert covers(found["early"], 0.2, 0.06)
    assert covers(found["late"], 0.2, 0.06)
    assert covers(found["bold"], 0, 0.06)
