"""Each cause is planted in synthetic logits, whose exact log-probabilities the log then holds."""

import json

import numpy as np
import polars as pl
import pytest
from logs import rlgroup

import rlgroup_frames as rf

STEPS, SIBLINGS, LENGTH, WORDS = 8, 8, 32, 60
STEP = np.repeat(np.arange(1, STEPS + 1), SIBLINGS)
EVERY, SOME, LATE = STEP > 0, np.arange(len(STEP)) % 8 == 0, STEP >= 6


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def keep_top(logits, share):
    ordered = -np.sort(-logits)
    mass = np.exp(log_softmax(ordered))
    lowest = np.where(mass.cumsum(-1) - mass < share, ordered, np.inf).min(-1, keepdims=True)
    return np.where(logits >= lowest, logits, -np.inf)


def simulate(fault="none", where=EVERY, noise=0.03, seed=0):
    """A run in which the rollouts `where` have the fault."""
    rng = np.random.default_rng(seed)
    shape = (len(STEP), LENGTH, WORDS)
    logits = rng.normal(size=shape) * rng.uniform(1, 7, (*shape[:2], 1)) + 3 * (
        np.arange(WORDS) == 7
    )
    noisy, drift = logits + rng.normal(0, noise, shape), rng.normal(size=shape)
    step = STEP[:, None, None]
    changed = {
        "colder": noisy / 0.8,
        "warmer": noisy / 1.25,
        "top-p": keep_top(noisy, 0.9),
        "top-p 0.98": keep_top(noisy, 0.98),
        "bias": noisy + 2 * (np.arange(WORDS) == 7),
        "drift": noisy + 0.06 * (step - 1) * drift,
        "sawtooth": noisy + 0.15 * ((step - 1) % 4) * drift,
        "other weights": noisy + 0.6 * drift,
    }.get(fault, noisy)
    sampled = log_softmax(np.where(where[:, None, None], changed, noisy))
    ids = (sampled + rng.gumbel(size=shape)).argmax(-1)
    sampler, trainer = (
        np.take_along_axis(side, ids[..., None], -1)[..., 0]
        for side in (sampled, log_softmax(logits))
    )
    if fault in ("late", "early"):
        trainer[where] = np.roll(trainer[where], 1 if fault == "late" else -1, axis=1)
    elif fault == "zeros":
        sampler[where, 10:16] = 0
    elif fault == "offset":
        trainer[where] -= 0.3
    return pl.DataFrame(
        {
            "step": STEP,
            "group_id": "g",
            "rollout_id": [f"r{n}" for n in range(len(STEP))],
            "reward": rng.integers(0, 2, len(STEP)),
            "token_ids": ids.tolist(),
            "sampler_logprobs": sampler.tolist(),
            "trainer_logprobs": trainer.tolist(),
        }
    )


def audit(rows, **settings):
    return rf.audit(rows, select=["logprob-mismatch"], **settings)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "where", "cause", "words"),
    [
        ("late", EVERY, "shift", "one token late"),
        ("early", SOME, "shift", "one token early"),
        ("colder", EVERY, "temperature", "The sampler's log-probabilities seem to use a lower"),
        ("warmer", LATE, "temperature", "The trainer's log-probabilities seem to use a lower"),
        ("colder", SOME, "temperature", "fitted"),
        ("top-p", SOME, "top-p", "fitted"),
        ("bias", LATE, "token", "higher for id 7."),
        ("zeros", SOME, "placeholder", "sampler's zeros"),
        ("drift", EVERY, "stale-weights", "grows"),
        ("sawtooth", EVERY, "stale-weights", "falls back"),
        ("other weights", EVERY, "unknown", "No known cause"),
        ("other weights", LATE, "unknown", "No known cause"),
        (
            "offset",
            EVERY,
            "unknown",
            "100% of the error is in tokens where the trainer's value is lower",
        ),
    ],
)
def test_a_planted_cause_is_named(fault, where, cause, words):
    found = audit(simulate(fault, where))
    (lead,) = found.leads.to_dicts()
    evidence = found.evidence("logprob-mismatch")
    assert (lead["severity"], set(evidence["cause"])) == ("warning", {cause})
    assert words in lead["message"]
    assert set(evidence["rollout_id"]) <= {f"r{n}" for n in np.flatnonzero(where)}
    assert len(evidence) >= where.sum() / 2
    if where is LATE:
        assert lead["onset_step"] == 6


def test_each_cause_is_distinguished_from_the_others():
    causes = {"late": "shift", "colder": "temperature", "top-p": "top-p", "bias": "token"}
    causes |= {"zeros": "placeholder", "drift": "stale-weights", "other weights": "unknown"}
    runs = pl.concat(simulate(fault).with_columns(run_id=pl.lit(fault)) for fault in causes)
    evidence = audit(runs).evidence("logprob-mismatch")
    assert set(evidence["run_id", "cause"].iter_rows()) == set(causes.items())


@pytest.mark.parametrize(("noise", "severities"), [(1e-6, []), (0.03, ["info"]), (0.12, ["info"])])
def test_rounding_is_no_warning_at_any_usual_level(noise, severities):
    found = audit(simulate(noise=noise))
    assert found.leads["severity"].to_list() == severities
    if severities:
        assert set(found.evidence("logprob-mismatch")["cause"]) == {"precision"}


@pytest.mark.long
def test_rounding_warns_above_a_threshold_that_the_user_set():
    found = audit(simulate(), thresholds={"logprob-mismatch": 1.01})
    assert found.leads["severity"].to_list() == ["warning"]


@pytest.mark.long
def test_a_clear_cause_warns_though_the_error_is_small():
    evidence = audit(simulate("top-p 0.98", noise=0.005)).evidence("logprob-mismatch")
    assert set(evidence["cause"]) == {"top-p"}
    assert evidence["step_error"].max() < 1.02


@pytest.mark.long
def test_values_that_are_not_finite_do_not_hide_the_cause():
    spoilt = pl.when(pl.int_range(pl.len()) == 3).then(-np.inf).otherwise(pl.element())
    rows = simulate("late").with_columns(pl.col("trainer_logprobs").list.eval(spoilt))
    (message,) = audit(rows).leads["message"]
    assert "one token late" in message
    assert "not all finite" in message


@pytest.mark.long
def test_the_lead_names_the_only_source_with_the_fault():
    rows = pl.concat(
        simulate(fault, seed=seed).with_columns(
            data_source=pl.lit(name), group_id=pl.lit(name), rollout_id=name + pl.col("rollout_id")
        )
        for seed, (name, fault) in enumerate({"code": "colder", "math": "none"}.items())
    )
    leads = rf.audit(rows).leads.filter(severity="warning")
    assert leads["check"].to_list() == ["logprob-mismatch"]
    assert "only in the source code." in leads["message"][0]


@pytest.mark.long
def test_figures_for_each_rollout_show_stale_weights_and_nothing_else():
    rows = simulate().select("step", "group_id", "reward")
    growing = audit(rows.with_columns(logprob_error=1 + 0.02 * pl.col("step")))
    assert set(growing.evidence("logprob-mismatch")["cause"]) == {"stale-weights"}
    level = audit(rows.with_columns(logprob_error=1.3))
    assert set(level.evidence("logprob-mismatch")["cause"]) == {"unknown"}
    assert "sampler_logprobs" in level.leads["advice"][0]


@pytest.mark.long
def test_a_large_log_is_diagnosed_from_a_sample_and_all_its_rollouts_are_cited(monkeypatch):
    monkeypatch.setattr("rlgroup_frames._measures.causes.loading._MOST_STEPS", 3)
    monkeypatch.setattr("rlgroup_frames._measures.causes.loading._SAMPLED_TOKENS", 400)
    evidence = audit(simulate("late", LATE)).evidence("logprob-mismatch")
    assert (set(evidence["cause"]), set(evidence["step"])) == ({"shift"}, {6, 7, 8})


def worked_example(tokens=None):
    rows = {
        "step": 1,
        "group_id": "g",
        "rollout_id": ["calm", "wild"],
        "reward": [0, 1],
        "token_ids": [[1, 2, 1, 3]] * 2,
        "sampler_logprobs": [[-0.1, -0.5, -2.0, -4.0]] * 2,
        "trainer_logprobs": [[-0.1, -0.5, -2.0, -4.0], [-0.1, -0.6, -1.8, -3.0]],
    }
    return pl.DataFrame(rows | ({"tokens": [tokens] * 2} if tokens else {}))


def test_the_loss_mask_gives_a_length_that_is_not_logged():
    rows = worked_example().with_columns(loss_mask=pl.Series([[1, 1, 1, 0], [1, 1, 1, 1]]))
    assert rf.read(rows).rollouts.collect()["response_tokens"].to_list() == [3, 4]


def test_the_breakdown_of_a_worked_example():
    found = rf.inspect_tokens(worked_example())
    assert found.by_step["mean_abs"].to_list() == pytest.approx([1.3 / 8])
    assert found.by_position["positions"].to_list() == ["0", "1 to 2", "3"]
    assert found.by_position["mean_gap"].to_list() == pytest.approx([0, 0.1 / 4, 0.5])
    assert found.by_probability["n_tokens"].to_list() == [2, 2, 2, 2]
    assert found.by_token["token"].to_list() == ["id 3", "id 1", "id 2"]
    assert found.by_token["error_share"].to_list() == pytest.approx([1 / 1.3, 0.2 / 1.3, 0.1 / 1.3])
    assert "1 2 ⟦1 ⟧⟦3 ⟧" in repr(found)
    assert set(found.response["rollout_id"]) == {"wild"}
    assert set(rf.inspect_tokens(worked_example(), "calm").response["gap"]) == {0}


def test_token_text_is_escaped_and_a_secret_is_masked_across_tokens():
    rows = worked_example(["<script>\x1b[2J", "Ġhf", "_" + "Qx7" * 5, "Zk9" * 5])
    found = rf.inspect_tokens(rows)
    for text in (repr(found), found._repr_html_(), json.dumps(found.to_dict())):
        assert "[secret]" in text
        assert not any(part in text for part in ("Qx7", "Zk9", "\x1b"))
    assert "<script>" not in found._repr_html_()


def test_a_tokenizer_gives_the_text(tmp_path):
    pytest.importorskip("tokenizers")
    vocabulary = {"?": 0, "▁the": 1, "▁cat": 2}
    decoder = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model, "decoder": decoder}))
    found = rf.inspect_tokens(worked_example(), tokenizer=tmp_path)
    assert found.response["token"].to_list() == [" the", " cat", " the", None]
    with pytest.raises(rf.RlgroupError, match="cannot be loaded"):
        rf.inspect_tokens(worked_example(), tokenizer="missing.json")


@pytest.mark.long
def test_the_command_prints_json_and_explains_mistakes():
    worked_example().write_ndjson("tokens.jsonl")
    assert json.loads(rlgroup("tokens", "tokens.jsonl", "--json").out)["cause"] == "unknown"
    assert "No rollout named 'nobody'" in rlgroup("tokens", "tokens.jsonl", "nobody").err
    with pytest.raises(rf.RlgroupError, match="Log the lists"):
        rf.inspect_tokens(worked_example().drop("trainer_logprobs"))
