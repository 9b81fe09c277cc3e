"""The digests, lengths and turn counts of a row's text. They are stored even under `no_text`."""

from itertools import chain

import polars as pl
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._formats.base import UNKNOWN_PROMPT
from rlgroup_frames._formats.inline import ANY_HINT, mark_turns
from rlgroup_frames._formats.messages import Transcript, list_spans
from rlgroup_frames._formats.values import encode

_BYTES_AT_ONCE = 1 << 18
_TRUE = pl.Series([True])
_TURNS = {"message_spans": pl.String, "response_chars": pl.Int64, "n_turns": pl.Int64}


def add_text_facts(rows: pl.DataFrame, *, are_events: bool) -> pl.DataFrame:
    """Fill in the keys and lengths that the format has not given."""
    response = pl.col("response")
    facts = {
        "response_chars": pl.coalesce("response_chars", response.str.len_chars().cast(pl.Int64)),
        "response_key": pl.coalesce(
            pl.when(pl.col("response_key") != "").then("response_key"), _digest(rows["response"])
        ),
        "reference_key": pl.coalesce(_digest(rows["reference"]), "reference_key"),
        "reference_is_json": pl.when(pl.col("reference").is_not_null())
        .then(pl.col("reference_is_json").fill_null(False))
        .otherwise("reference_is_json"),
    }
    if not are_events:
        prompt_key = pl.coalesce(
            "prompt_key", pl.when(pl.col("prompt") != "").then(_digest(rows["prompt"]))
        )
        is_a_turn = response.is_not_null() | pl.col("turn").is_not_null()
        facts["prompt_key"] = pl.when(prompt_key != UNKNOWN_PROMPT).then(prompt_key)
        facts["n_turns"] = pl.coalesce("n_turns", pl.when(is_a_turn).then(1))
    return rows.with_columns(**facts)


def add_inline_turns(rows: pl.DataFrame) -> pl.DataFrame:
    """Find the turns inside plain-text responses. Only likely candidates are parsed in Python."""
    if "response" not in rows or not (hinted := rows["response"].str.contains(ANY_HINT)).any():
        return rows
    places = hinted.arg_true()
    prompts = rows["prompt"].gather(places) if "prompt" in rows else [None] * len(places)
    found = []
    for place, text, prompt in zip(places, rows["response"].gather(places), prompts, strict=True):
        if type(response := mark_turns(text, prompt)) is Transcript:
            spans = list_spans(prompt, response)
            described = encode(spans).decode() if spans else None
            found.append((place, described, response.policy_chars, response.turns))
    turns = pl.DataFrame(found, {"place": pl.UInt32} | _TURNS, orient="row")
    if "turn" in rows:  # the log counts the turns itself
        turns = turns.with_columns(
            n_turns=pl.when(rows["turn"].gather(turns["place"]).is_null()).then("n_turns")
        )
    columns = {}
    for name in _TURNS:
        values = turns[name].clear(len(rows)).scatter(turns["place"], turns[name])
        columns[name] = pl.coalesce(name, values) if name in rows else values
    return rows.with_columns(**columns)


def _digest(texts: pl.Series) -> pl.Series:
    """Each text's digest. Siblings share a prompt, so adjacent equal texts are hashed once."""
    if texts.null_count() == len(texts):
        return texts
    # These Series methods run no Polars query, which would cost as much as a hundred digests.
    is_first = pl.concat([_TRUE, texts[1:].ne_missing(texts[:-1])])
    encoded = texts.filter(is_first).cast(pl.Binary)
    # Each text is copied into Python, so take only as many as fit the processor's cache.
    count = 1 + len(encoded) * _BYTES_AT_ONCE // (1 + int(encoded.estimated_size()))
    firsts = chain.from_iterable(
        encoded.slice(n, count).to_list() for n in range(0, len(encoded), count)
    )
    if texts.has_nulls():
        digests = [None if text is None else xxh3_128_hexdigest(text) for text in firsts]
    else:
        digests = list(map(xxh3_128_hexdigest, firsts))
    keys = pl.Series(digests, dtype=pl.String)
    return keys if len(keys) == len(texts) else keys[is_first.to_numpy().cumsum() - 1]
