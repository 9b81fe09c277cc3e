"""The transforms against answers recorded from the trainers' own code."""

import json
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import rlgroup_frames as rf
from rlgroup_frames._transforms.presets import ESTIMATORS, RULES


@cache
def vectors(name):
    lines = (
        (Path(__file__).parent.parent / "data/vectors" / f"{name}.jsonl").read_text().splitlines()
    )
    return [json.loads(line) for line in lines]


def preset_of(row):
    """The preset that a vector was recorded under, if we have one."""
    trainer = {"RL": "nemo"}.get(name := row["upstream"].split("/")[1], name.lower())
    p, kind = row["parameters"], row["estimator"].removesuffix("_vectorized")
    if kind == "grpo" and trainer == "nemo":
        kind = {(1, 1): "grpo", (0, 1): "grpo-mean", (1, 0): "rloo", (0, 0): "dr-grpo"}[
            p["use_leave_one_out_baseline"], p["normalize_rewards"]
        ]
    elif kind == "grpo" and trainer == "trl":
        kind = {"group": "grpo", "batch": "grpo-batch", "none": "dr-grpo"}[p["scale_rewards"]]
    elif p.get("norm_adv_by_std_in_grpo") is False:
        kind = "dr-grpo"
    elif (
        row["estimator"] == "rloo_vectorized"
        or p.get("normalize_advantages")
        or p.get("grpo_std_normalization") is False
        or p.get("use_leave_one_out_baseline") is False
    ):
        return None
    kind = {"group_norm": "grpo", "max_rl": "maxrl", "dr_grpo": "dr-grpo"}.get(kind, kind)
    return f"{trainer}/{'reinforce-baseline' if kind.startswith('reinforce') else kind}"


def float32(values):
    return pl.Series(values, dtype=pl.Float32).cast(pl.Float64)


def advantage_input(row):
    given = row["inputs"]
    # slime takes the whole batch as one group when its size is not the configured one.
    merged = row["upstream"] == "THUDM/slime" and row["case"] == "uneven_shuffled"
    rewards = given.get("reward_components") or {"reward": given["rewards"]}
    return pl.DataFrame(
        {
            "run_id": row["id"],
            "group_id": [0 if merged else group for group in given["group_ids"]],
            "response_tokens": given["response_lengths"],
            **{name: float32(values) for name, values in rewards.items()},
        }
    )


def tolerance_of(preset, row):
    # NeMo RL's E[r²] − E[r]² loses digits on these even in float64.
    loose = preset.startswith("nemo") and row["case"] in ("near_constant", "large_offset")
    return 1e-3 if loose else 1e-5


# These trainers have no vectors. test_samples.py holds their presets to plain Python.
UNRECORDED = ("areal/", "roll/", "tinker/", "open-instruct/")


# No vector has a population deviation. test_replay.py holds those presets to plain Python.
@pytest.mark.parametrize(
    "preset",
    [
        name
        for name, e in ESTIMATORS.items()
        if not e.population and not name.startswith(UNRECORDED)
    ],
)
def test_presets_match_upstream(engine, preset):
    # SkyRL's answers were recorded only with its division. Without it, its arithmetic is verl's.
    recorded_as = {"skyrl/dr-grpo": "verl/dr-grpo"}.get(preset, preset)
    batches = {}
    for row in vectors("advantages"):
        if preset_of(row) == recorded_as:
            names = list(row["inputs"].get("reward_components", []))
            p = row["parameters"]
            weights = p.get("reward_weights") or p.get("gdpo_reward_weights") or [1.0] * len(names)
            batches.setdefault(tuple(zip(names, weights, strict=True)), []).append(row)
    assert batches
    for weights, rows in batches.items():
        frame = pl.concat(map(advantage_input, rows))
        result = engine("advantages", frame, preset, weights=dict(weights) or None)
        for row in rows:
            tolerance = tolerance_of(preset, row)
            expected = np.array(row["expected_f64"]["advantages"], dtype=float)
            actual = result.filter(run_id=row["id"])["advantage"].to_numpy()
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=row["case"])


def test_expressions_match_upstream():
    compared = set()
    for row in vectors("advantages"):
        preset = preset_of(row)
        if preset not in ESTIMATORS or ESTIMATORS[preset].reads_batch:
            continue
        # An expression sees no lengths, and some trainers give an empty response 0.
        frame = advantage_input(row).filter(pl.col("response_tokens").min() > 0)
        if frame.is_empty() or "reward_components" in row["inputs"]:
            continue
        actual = frame.select(rf.expr.advantage("reward", preset).over("group_id")).to_series()
        expected = np.array(row["expected_f64"]["advantages"], dtype=float)
        tolerance = tolerance_of(preset, row)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=row["id"])
        compared.add(preset)
    assert {"verl/grpo", "nemo/grpo", "trl/rloo", "skyrl/maxrl", "openrlhf/grpo"} <= compared


def rule_of(row):
    p = row["parameters"]
    return {
        "upstream": "dapo",
        "pr4789_keep_interior": "keep-interior",
        "threshold_1e-6": "std-threshold",
        "ReplayBuffer._dapo_filtered_keys": "verl-v1",
        "dynamic_sampling": "nemo" if p.get("use_leave_one_out_baseline") else "nemo-mean",
        "check_reward_nonzero_std": "slime" if p["dtype"] == "float64" else None,
        "_generate_vllm": "openrlhf",
        "zero_variance_filter": "skyrl-zero-variance",
        "handle_filter_sampling": "skyrl",
    }[p.get("variant", row["function"])]


def is_accident(rule, rewards):
    """Whether upstream's answer for this group is decided by rounding or row order."""
    if None in rewards:
        return rule == "skyrl-zero-variance"
    spread, size = max(rewards) - min(rewards), max(1, *map(abs, rewards))
    if len(rewards) == 1 or (spread == 0 and rewards[0] in (0, 1, -1, 0.5)):
        return False
    if rule.startswith("nemo"):  # E[r²] − E[r]² in float32 resolves about 1e-3 of the reward.
        return spread <= 1e-3 * size or (rule == "nemo" and rewards[-1] == pytest.approx(0.51))
    return RULES[rule].test == "varies" and spread <= 1e-6 * size


@pytest.mark.parametrize("rule", RULES)
def test_filters_match_upstream(engine, rule):
    cases = []
    for row in vectors("filters"):
        if row["kind"] == "filter" and rule_of(row) == rule:
            groups = row["inputs"].get("unshaped_groups", row["inputs"]["groups"])
            cast = getattr(np, row["parameters"]["dtype"])
            for group, keep in zip(groups, row["expected"]["keep"], strict=True):
                rewards = [None if r is None else float(cast(r)) for r in group]
                if not is_accident(rule, rewards):
                    cases.append((rewards, keep))
    assert len(cases) > 40
    rollouts = pl.DataFrame(
        [{"group_id": i, "reward": r} for i, (rewards, _) in enumerate(cases) for r in rewards]
    )
    result = engine("filter_groups", engine("group_stats", rollouts), rule, reward_range=(0, 1))
    assert result["n_kept"].to_list() == [sum(keep) for _, keep in cases]
    assert result["kept"].to_list() == [any(keep) for _, keep in cases]


def test_overlong_shaping_matches_upstream(engine):
    rows = [row for row in vectors("filters") if "buffer" in row["parameters"]]
    assert len(rows) == 6
    for row in rows:
        p, given = row["parameters"], row["inputs"]
        frame = pl.DataFrame(
            {"reward": given["rewards"], "response_tokens": given["response_lengths"]}
        )
        capped = row["upstream"].startswith("OpenRLHF")
        result = engine(
            "shape_overlong", frame, p["max_length"], p["buffer"], factor=p["factor"], capped=capped
        )
        assert result["shaped_reward"].to_list() == pytest.approx(row["expected"]["rewards"], 1e-6)


@pytest.mark.parametrize(("boundary", "era"), [("length", "new"), ("role", "old")])
def test_prompt_boundaries_match_nemo(engine, boundary, era):
    for row in vectors("prompt_boundary"):
        given = row["inputs"]["rollouts"]
        frame = pl.DataFrame(
            [{"messages": r["message_log"], "prompt_length": r["length"]} for r in given]
        )
        expected = [
            list(chain(*(r["message_log"][i]["token_ids"] for i in chosen)))
            for r, chosen in zip(given, row["expected"][era]["prompt_messages"], strict=True)
        ]
        result = engine("initial_prompts", frame, boundary=boundary)
        assert result["prompt_token_ids"].to_list() == expected, row["case"]
