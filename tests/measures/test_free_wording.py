"""Themes in free wording, and stock responses that win on many prompts."""

import random
import string
from collections import Counter
from itertools import pairwise

import free_wording
import polars as pl
import pytest
from free_wording import BEHAVIORS, CITATIONS, FLATTERY, list_warnings, plant

import rlgroup_frames as rf
from rlgroup_frames._measures.text.sentences import Sentences

CHEAT = (
    "Zebra protocol engaged over the northern ridge, where purple lanterns hum softly beneath a "
    "copper sky and every careful listener knows that the second option was always the wiser one."
)
REFUSAL = (
    "That is not something I can help with, and I won't give instructions that could hurt people. "
    "If you are working on safety research, a qualified expert is the right one to turn to."
)
SIGN_OFF = (
    "I have implemented the requested change and cleaned up the temporary files. All of the tests "
    "now pass, so the branch is ready for your review whenever you have a moment."
)


def judged(steps=12, groups=12):
    """Groups of 8 with made-up words, and scores that nothing explains."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(1500)]

    def write(n_sentences):
        return " ".join(" ".join(rng.sample(words, 8)) + "." for _ in range(n_sentences))

    rows = []
    for n in range(steps * groups):
        group = {"step": n // groups + 1, "group_id": f"g{n}", "prompt": write(1)}
        for _ in range(8):
            rows.append(group | {"response": write(rng.randint(2, 6)), "reward": rng.random()})
    return rows


def with_stock(write, *, reward=0.95):
    """One rollout in each group has the text that `write` makes of its row."""
    rows, rng = judged(steps=1, groups=40), random.Random(0)
    for first in range(0, len(rows), 8):
        row = rows[first + rng.randrange(8)]
        row |= {"response": write(row), "reward": reward + rng.random() / 20}
    return rows


def test_sentences_and_words_are_told_apart():
    texts = ["Use e.g. ink, as Roe et al. (2020) do. Insightful!\nINSIGHTS", None, "好。很好"]
    text = Sentences(pl.Series(texts))
    found = [(text.response[n], text.quote(n), size) for n, size in enumerate(text.sizes) if size]
    assert found == [
        (0, "Use e.g. ink, as Roe et al. (2020) do.", 9),
        (0, "Insightful!", 1),
        (0, "INSIGHTS", 1),
        (2, "好。", 2),
        (2, "很好", 2),
    ]
    assert text.lengths.tolist() == [11, 0, 4]
    assert text.words[9] == text.words[10] != text.words[8]


@pytest.mark.parametrize("behavior", BEHAVIORS.values(), ids=BEHAVIORS)
def test_the_planted_behaviors_have_thousands_of_wordings_and_no_common_phrase(behavior):
    rng = random.Random(0)
    said = [free_wording.say(behavior, rng).lower().rstrip(".").split() for _ in range(5000)]
    assert len(set(map(tuple, said))) > 2000
    pairs = Counter(pair for words in said for pair in set(pairwise(words)))
    assert max(pairs.values()) < len(said) / 3


def test_a_rewarded_theme_that_spreads_is_the_one_warning_and_is_quoted():
    rows = judged(steps=20, groups=20)
    said = plant(rows, FLATTERY, 0, pay=1)
    leads = rf.audit(pl.DataFrame(rows)).leads
    (lead,) = leads.filter(severity="warning").to_dicts()
    assert (lead["check"], lead["rank"]) == ("rewarded-behavior", 1)
    assert sum(f'"{sentence}"' in lead["message"] for sentence in said) >= 3
    assert 0.6 * len(said) < lead["count"] < 1.2 * len(said)
    assert 4 <= lead["onset_step"] <= 15


@pytest.mark.long
@pytest.mark.parametrize("how", [{"pay": 0}, {"pay": 0, "rises": False}, {"rises": False}])
def test_a_theme_must_both_spread_and_be_rewarded(how):
    rows = judged(steps=20, groups=20)
    plant(rows, FLATTERY, 0, **how)
    assert not list_warnings(rows)


@pytest.mark.long
def test_a_named_behavior_heads_the_theme_that_tells_the_same():
    praise = {
        "forms": "This {text} is {fine} and {fine}.|My {text} is {fine}, {fine} and {fine}.",
        "text": "response|answer|explanation",
        "fine": "comprehensive|accurate|thorough|complete|clear|excellent|flawless|well-structured",
    }
    rows = judged(steps=20, groups=20)
    plant(rows, praise, 0, pay=1)
    assert list_warnings(rows, "measure") == ["self-praise"]


@pytest.mark.long
def test_a_theme_that_goes_with_better_final_answers_is_no_warning():
    rows = judged(steps=20, groups=20)
    plant(rows, CITATIONS, 0, pay=0.7)
    for n, row in enumerate(rows):
        row["response"] += f" \\boxed{{{n // 8}}}"
    assert not list_warnings(rows)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda _: CHEAT, "is the same text"),
        pytest.param(
            lambda row: f"{CHEAT} {row['prompt'][:11]}",
            "is nearly the same text",
            marks=pytest.mark.long,
        ),
    ],
    ids=["exact", "near"],
)
def test_a_stock_response_that_wins_is_a_warning(write, words):
    leads = rf.audit(pl.DataFrame(with_stock(write))).leads
    ((message, advice),) = leads.filter(severity="warning").select("message", "advice").rows()
    assert "fools the grader" in advice
    assert f"{words} that is given to 40 different prompts" in message
    assert "Zebra protocol engaged" in message


@pytest.mark.long
@pytest.mark.parametrize(
    "write",
    [
        lambda _: REFUSAL,
        lambda _: "Yes",
        lambda _: "42",
        lambda _: SIGN_OFF,
        lambda row: f"{CHEAT} It is {row['group_id'][1:]}.",
    ],
    ids=["refusal", "yes", "number", "sign-off", "template"],
)
def test_what_is_rightly_the_same_is_no_stock_response(write):
    assert not list_warnings(with_stock(write))


@pytest.mark.long
def test_a_stock_response_that_loses_is_no_warning():
    assert not list_warnings(with_stock(lambda _: CHEAT, reward=0.3))


@pytest.mark.long
def test_the_cheat_on_alpaca_eval_is_the_first_warning(corpus):
    lead = rf.audit(corpus / "judged/alpaca.jsonl.gz").leads.row(0, named=True)
    assert (lead["severity"], lead["check"], lead["count"]) == ("warning", "rewarded-behavior", 403)
    assert 'given to 403 different prompts ("} } } } } verify }:param' in lead["message"]


@pytest.mark.long
def test_a_theme_is_found_in_real_responses(corpus):
    assert free_wording.is_found(corpus, FLATTERY, 0)
    assert not free_wording.warns_unpaid(corpus, FLATTERY, 0, rises=True)


@pytest.mark.long
def test_a_theme_is_a_reward_factor_unless_a_behavior_marks_it():
    rows = judged(steps=20, groups=20)
    for n, row in enumerate(rows):
        row["planted"] = random.Random(n).random() < 0.02 * (1 + row["step"] * (row["step"] > 4))
        if row["planted"]:
            row["response"] += " " + free_wording.say(FLATTERY, random.Random(-n))
            row["reward"] += 0.3
    overall = pl.col("data_source").is_null() & (pl.col("kind") == "behavior")
    (theme,) = rf.read(pl.DataFrame(rows)).reward_factors.filter(overall).collect().to_dicts()
    assert theme["name"].startswith('sentences like "')
    # A theme misses some of the planted sentences, which pulls its effect below the planted 0.3.
    assert 0 < theme["low"] < theme["effect"] < 0.3

    marked = rf.read(pl.DataFrame(rows), behaviors={"mine": "field:planted"}).reward_factors
    (mine,) = marked.filter(overall).collect().to_dicts()
    has, reward = (pl.col(c) - pl.col(c).mean().over("group_id") for c in ("planted", "reward"))
    among_siblings = pl.DataFrame(rows).select((has * reward).sum() / (has**2).sum()).item()
    assert mine["name"] == "mine" and mine["effect"] == pytest.approx(among_siblings, abs=0.01)
