"""The search's fast routines agree with plain Python."""

import random
import re
import threading
from collections import defaultdict

import polars as pl
import pytest

from rlgroup_frames._measures.search.structure import ends_on_reference
from rlgroup_frames._measures.text.grams import Grams
from rlgroup_frames._measures.text.tokens import Tokens
from rlgroup_frames._measures.threads import map_in_threads, run_in_background


@pytest.mark.parametrize(("n_texts", "longest"), [(3, 4), (40, 1), (40, 2), (120, 12)])
def test_frequent_ngrams_are_found_where_they_occur(n_texts, longest):
    draw = random.Random(n_texts)
    texts = [draw.choices("abcd", [8, 4, 2, 1], k=draw.randint(0, longest)) for _ in range(n_texts)]
    texts = [["a"], *texts, *texts[:10]]
    starts, owners, place = defaultdict(list), defaultdict(set), 0
    for owner, words in enumerate(texts):
        for n in range(len(words)):
            for size in range(1, min(3, len(words) - n) + 1):
                starts[tuple(words[n : n + size])].append(place + n)
                owners[tuple(words[n : n + size])].add(owner)
        place += len(words)

    tokens = Tokens(pl.Series([" ".join(words) or None for words in texts]))
    grams = Grams(tokens)
    found = {
        tuple(tokens.names[n] for n in tokens.get_ids(start, size)): start.tolist()
        for start, size in grams.locate(pl.int_range(grams.count, eager=True).to_numpy())
    }
    assert [tokens.names[n] for n in tokens.ids] == [word for words in texts for word in words]
    assert found == {run: places for run, places in starts.items() if len(owners[run]) >= 8}


def test_a_reference_counts_only_where_it_stands_alone():
    texts = ["It is 12.", "12.5", "3.12", "112", "1212", "121 or 12", "PARIS!", "parish", "(a+b)"]
    pairs = [(text, part) for text in texts for part in ("12", "Paris", "a+b")]
    rows = pl.DataFrame([*pairs, (None, "12"), ("12", None)], ["words", "reference"], orient="row")
    expected = [
        bool(re.search(rf"(?i)(?<![\w.]){re.escape(part)}(?!\w|\.\d)", text))
        for text, part in pairs
    ]
    assert rows.select(ends_on_reference()).to_series().to_list() == [*expected, None, None]


@pytest.mark.parametrize("n_threads", [1, 2])
def test_threads_keep_order_errors_and_the_limit_of_polars(monkeypatch, n_threads):
    monkeypatch.setattr(pl, "thread_pool_size", lambda: n_threads)
    assert map_in_threads(abs, [-3, 1, -2]) == [3, 1, 2]
    with run_in_background(lambda _: threading.get_ident(), None) as result:
        assert (result() == threading.get_ident()) == (n_threads == 1)
    with run_in_background(int, "x") as result, pytest.raises(ValueError, match="'x'"):
        result()
