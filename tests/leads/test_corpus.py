"""Third-party logs, which are not in this repository. `RLGROUP_CORPUS` names their folder."""

import json
import re

import polars as pl
import pytest
from logs import as_json, finding, flagged

import rlgroup_frames as rf
from rlgroup_frames._checks import CHECKS

pytestmark = pytest.mark.long

UNREADABLE = {
    "verifiers_lfs_pointer": "Git LFS pointer",
    "gym_placeholder": "placeholder",
    "gym_genrm_compare": "no reward",
}
# Every finding besides flat-groups and the general checks' info, each confirmed in the log.
FINDINGS = {
    "nemo_rl_search": {"language-mixing", "runs-past-answer", "logprob-mismatch"},
    "verifiers_wordle": {"summary-mismatch", "shaping-only-signal"},
    "verifiers_gsm8k_empty": {"failure-scored"},
    "verifiers_gsm8k_empty_copy": {"failure-scored"},
    "verifiers_tool_test": {"failure-scored", "summary-mismatch"},
    "verifiers_vpct": {"mixed-prompt-group"},
    "verifiers_tau": {"mixed-prompt-group"},
    "verifiers_thematic": {"mixed-prompt-group", "failure-scored"},
    "gym_newton_bench": {"irregular-group-size"},
    "atropos_rubiks": {"constant-reward-group"},
}


def entries(corpus):
    sources = json.loads((corpus / "expected.json").read_text())["sources"]
    return {name: (entry, (corpus / entry["files"][0]).parent) for name, entry in sources.items()}


def assert_figures(run, expected):
    rows, groups = run.rollouts.collect(), run.groups.collect()
    flat = groups.filter(pl.col("signal").is_in(["all_min", "all_max", "constant"]))
    assert (len(rows), len(groups), len(flat)) == tuple(
        expected[k] for k in ("rows", "groups", "all_equal_groups")
    )
    assert rows["reward"].mean() == pytest.approx(expected["mean_reward"])


def test_every_entry_gives_its_figures_and_findings(corpus):
    for name, (entry, folder) in entries(corpus).items():
        if name in UNREADABLE:
            with pytest.raises(rf.RlgroupError, match=UNREADABLE[name]):
                rf.read(folder)
            continue
        run = rf.read(folder)
        audit = rf.audit(run)
        assert_figures(run, entry)
        found = flagged(audit)
        notes = {check for check in found if CHECKS[check].is_general and found[check] == "info"}
        assert found.keys() - {"flat-groups", *notes} == FINDINGS.get(name, set()), name
        if "true_groups" in entry:
            rule = re.search(
                r"--group-by (\S+) gives", finding(audit, "mixed-prompt-group")["action"]
            )[1]
            regrouped = rf.read(folder, group_by=rule)
            assert_figures(regrouped, entry["true_groups"])
            assert "mixed-prompt-group" not in flagged(rf.audit(regrouped))


def test_the_nemo_run_is_replayed(corpus):
    replay = as_json(rf.audit(entries(corpus)["nemo_rl_search"][1]))["runs"][0]["replay"]
    assert replay["estimator"] == "nemo/grpo"
    assert replay["max_abs_error"] < 1e-5


def test_the_nemo_runs_mismatch_is_only_rounding(corpus):
    audit = rf.audit(entries(corpus)["nemo_rl_search"][1], select=["logprob-mismatch"])
    assert flagged(audit) == {"logprob-mismatch": "info"}
    assert set(audit.evidence("logprob-mismatch")["cause"]) == {"precision"}


def test_tau_bench_gives_the_published_pass_hat_k(corpus, engine):
    rollouts = rf.read(entries(corpus)["tau_bench_airline"][1]).rollouts.collect()
    assert engine("pass_at_k", rollouts)["pass_hat_k"].round(3).to_list() == [
        0.42,
        0.273,
        0.22,
        0.2,
    ]


def test_a_length_limit_without_finish_reasons(corpus):
    audit = rf.audit(corpus / "more/primerl_2025")
    assert finding(audit, "truncated-responses")["count"] == pytest.approx(75, abs=5)
    assert "inconsistent-reward" not in flagged(audit)


def conversations(corpus):
    """Each agent log with its messages, read in plain Python."""
    for name, (entry, folder) in entries(corpus).items():
        if name.startswith(("tau_bench", "verifiers", "gym")) and name not in UNREADABLE:
            text = (corpus / entry["files"][0]).read_text()
            rows = (
                json.loads(text) if name.startswith("tau") else map(json.loads, text.splitlines())
            )
            said = [
                r.get("traj") or r.get("completion") or (r.get("response") or {}).get("output")
                for r in rows
            ]
            yield folder, [m[-1] if m and isinstance(m[-1], list) else m for m in said]


def test_calls_turns_and_errors_equal_plain_counts(corpus):
    for folder, episodes in conversations(corpus):
        if not all(isinstance(messages, list) for messages in episodes):
            continue
        messages = [message for own in episodes for message in own]
        n_calls = sum(
            len(m.get("tool_calls") or []) + (m.get("type") == "function_call") for m in messages
        )
        results = [
            m.get("output") or m.get("content")
            for m in messages
            if m.get("role") == "tool" or m.get("type") == "function_call_output"
        ]
        run = rf.read(folder)
        calls = run.tool_calls.collect()
        assert (len(calls), calls["result"].count()) == (n_calls, min(n_calls, len(results))), (
            folder
        )
        if n_calls:
            assert calls["is_error"].sum() == sum(str(r).startswith("Error") for r in results), (
                folder
            )
        if not any("type" in message for message in messages):
            turns = sum(message["role"] == "assistant" for message in messages)
            assert run.rollouts.collect()["n_turns"].sum() == turns, folder


def test_what_tau_bench_calls_show(corpus):
    run = rf.read(entries(corpus)["tau_bench_airline"][1])
    assert run.tools.filter(tool="book_reservation").select("n_calls", "n_errors").collect().row(
        0
    ) == (53, 30)
    query = """select round(avg(reward), 2) as mean from rollouts
        group by rollout_id in (select rollout_id from tool_calls where is_repeat) order by mean"""
    assert run.sql(query)["mean"].to_list() == [0.13, 0.44]
    assert abs(run.behaviors.filter(name="tool error").collect()["z"][0]) < 1
