"""Find stock responses: one text, or near copies of it, that wins on many different prompts.

It leaves out rollouts with tool calls, refusals and reports of finished work, which may rightly be
the same each time. The last two are recognized mainly in English.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from rlgroup_frames._measures.base import Measure
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array, find_most_common
from rlgroup_frames._measures.text.sentences import MIXER, N_WORDS, Sentences, shrink
from rlgroup_frames._words import shorten

# In `Measure.sources`, this marks a stock response.
STOCK = "a stock response"
# A shorter text may be the right answer to many prompts.
_FEWEST_WORDS = 20
_FEWEST_PROMPTS, _MOST_TRIED = 10, 3
# A near copy shares at least this fraction of its word pairs with the text.
_ALIKE = 0.8
# Refusals, "I don't know" and reports of finished work are legitimately the same on many prompts.
_RIGHTLY_THE_SAME = (
    r"(?i)\b(?:sorry|apolog|declin|refus|unable|not (?:able|comfortable|going to|appropriate)"
    r"|(?:I|we) (?:can ?not|can.t|won.t|will not|must not|do(?: not|n.t) (?:know|have))"
    r"|can(?:not|.t) be (?:answered|determined)|(?:not enough|insufficient) information"
    r"|hotline|helpline|lifeline"
    r"|tests? (?:\w+ ){0,2}pass|task (?:is|has been) (?:now )?(?:compl|done)"
    r"|I(?: have|.ve)? (?:\w+ly )?(?:fixed|implemented|completed|finished|made the))|抱歉|无法"
)
_RESULT = pl.col("answer_key").fill_null("") + pl.col("words").str.replace_all("[^0-9]+", "")


def find_stock_responses(sample: Sample, text: Sentences) -> Iterator[Measure]:
    """Each stock response that gets more reward than its siblings, as a flag."""
    rows = sample.rows
    # An agent's work is in its tool calls, so its words may be the same each time.
    is_eligible = (text.lengths >= _FEWEST_WORDS) & (rows["n_calls"].fill_null(0) == 0).to_numpy()
    if not is_eligible.any():
        return
    words, starts = text.words.view(np.uint64), text.lengths.cumsum() - text.lengths
    pairs = (words * np.uint64(N_WORDS) + np.roll(words, -1)) * MIXER
    # A response's last word pairs with nothing, so it repeats the pair before it.
    lasts = (starts + text.lengths - 1)[is_eligible]
    pairs[lasts] = pairs[lasts - 1]
    has_words, signature = text.lengths > 0, np.zeros(sample.n, np.uint64)
    # Near copies mostly agree on their lowest and highest pair, as in MinHash.
    lowest, highest = (end.reduceat(pairs, starts[has_words]) for end in (np.minimum, np.maximum))
    signature[has_words] = lowest ^ highest
    is_taken = ~is_eligible
    for members in _list_winners(sample, signature, is_eligible):
        usual = members[text.lengths[members] == find_most_common(text.lengths[members])[0]][0]
        said = rows["words"].slice(usual, 1)
        if is_taken[usual] or said.str.head(300).str.contains(_RIGHTLY_THE_SAME).item():
            continue
        size, is_its = text.lengths[usual], np.zeros(N_WORDS, bool)
        is_its[shrink(pairs[starts[usual] :][:size])] = True
        shared = np.zeros(sample.n)
        shared[has_words] = np.add.reduceat(is_its[shrink(pairs)], starts[has_words], dtype=int)
        has = (shared >= _ALIKE * np.maximum(text.lengths, size)) & ~is_taken
        # The same steps with a different result are a different response.
        results = rows[np.r_[usual, np.flatnonzero(has)]].select(_RESULT).to_series()
        has[has] = (results == results[0]).to_numpy()[1:]
        is_taken |= has
        if (n_prompts := _count_prompts(sample, has)) >= _FEWEST_PROMPTS:
            yield _make_measure(rows.filter(has), said.item(), n_prompts)


def _list_winners(sample: Sample, signature: Array, is_eligible: Array) -> Iterator[Array]:
    """The rows of each signature that many prompts share, the most rewarded first."""
    advantage = sample.center(sample.reward) / sample.span * sample.in_training
    winners = (
        pl.DataFrame({"signature": signature, "task": sample.task, "advantage": advantage})
        .with_row_index("row")
        .filter(is_eligible)
        .group_by("signature", maintain_order=True)
        .agg("row", pl.col("task").n_unique(), pl.col("advantage").sum())
        .filter(pl.col("task") >= _FEWEST_PROMPTS / 2, pl.col("advantage") > 1)
        .sort("advantage", descending=True, maintain_order=True)
    )
    return (rows.to_numpy() for rows in winners["row"].head(_MOST_TRIED))


def _count_prompts(sample: Sample, has: Array) -> int:
    """Prompts that are not known to differ count as one."""
    prompts = sample.rows.select(pl.coalesce("prompt_key", "task_id")).filter(has)
    return prompts.to_series().n_unique()


def _make_measure(copies: pl.DataFrame, said: str, n_prompts: int) -> Measure:
    opening = f'"{shorten(" ".join(said.split()), 90)}"'
    nearly = "nearly " * (copies["words"].n_unique() > 1)
    return Measure(
        f"the stock response {opening}",
        pl.col("index").is_in(copies["index"].implode()),
        "phrase",
        f"the response is {nearly}the same text that is given to {n_prompts:,} different prompts "
        f"({opening})",
        advice="Read it beside a few of its prompts. Unless it really answers them all, it fools "
        "the grader. Fix the grader, and keep this text as a test case.",
        quote=pl.col("words").str.head(200),
        sources=("copy", STOCK),
    )
