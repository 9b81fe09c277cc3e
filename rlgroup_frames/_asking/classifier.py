"""Guess the model's answers from hashed words and word pairs, by logistic regression.

The guesses only narrow the intervals in `estimates.py`, which measures their error.
"""

import numpy as np
import polars as pl

_FOLDS = 5
_BUCKETS = 1 << 20
# It learns from the grams that go best with the answer.
_MOST_FEATURES = 150
_LEAST_OF_EACH_ANSWER = 5
_END_CHARS, _CLOSING_CHARS = 2000, 200
_NEWTON_STEPS = 8


def guess_answers(texts: pl.Series, answers: np.ndarray) -> np.ndarray:
    """Each text's chance of YES. `answers` is 1, 0 or NaN, and no guess has seen its own."""
    is_known = ~np.isnan(answers)
    guesses = np.zeros(len(texts))
    if min((answers == 1).sum(), (answers == 0).sum()) < _LEAST_OF_EACH_ANSWER:
        return guesses
    rows, grams = _hash_grams(texts)
    folds = np.arange(len(texts)) % _FOLDS
    for fold in range(_FOLDS):
        is_taught = is_known & (folds != fold)
        features = _choose_features(rows, grams, answers, is_taught)
        weights = _fit(features[is_taught], answers[is_taught])
        guesses[folds == fold] = _squash(features[folds == fold] @ weights)
    # Rescale to fit the answers best. Guesses that tell nothing become a constant.
    centred = guesses - guesses[is_known].mean()
    slope = centred[is_known] @ answers[is_known] / max((centred[is_known] ** 2).sum(), 1e-9)
    return np.asarray(np.clip(answers[is_known].mean() + max(slope, 0) * centred, 0, 1))


def _hash_grams(texts: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Which text has which gram, each pair once. Those of its closing words also count apart."""
    text, word, row = pl.col("text"), pl.col("word"), pl.col("row")
    ends = text.str.head(_END_CHARS) + text.str.slice(_END_CHARS).str.tail(_END_CHARS)
    frame, keys = texts.to_frame("text").with_row_index("row"), []
    for seed, part in enumerate([ends, text.str.tail(_CLOSING_CHARS)]):
        words = (
            frame.select(row, word=part.str.to_lowercase().str.extract_all(r"\w+|[^\w\s]"))
            .explode("word", empty_as_null=False)
            .with_columns(word.hash(seed))
        )
        pair = pl.struct(word, next=pl.when(row == row.shift(-1)).then(word.shift(-1))).hash()
        for gram in (word, pair):
            keys.append(words.select(row.cast(pl.UInt64) * _BUCKETS + gram % _BUCKETS).to_series())
    distinct = pl.concat(keys).sort().unique(maintain_order=True).cast(pl.Int64).to_numpy()
    return distinct // _BUCKETS, distinct % _BUCKETS


def _choose_features(
    rows: np.ndarray, grams: np.ndarray, answers: np.ndarray, is_taught: np.ndarray
) -> np.ndarray:
    """A row for each text: a constant, and each chosen gram scaled by how telling it is."""
    taught, n = is_taught[rows], is_taught.sum()
    seen, places, counts = np.unique(grams[taught], return_inverse=True, return_counts=True)
    excess = np.bincount(places, answers[rows[taught]] - answers[is_taught].mean(), len(seen))
    # It is the squared correlation with the answer, but for a factor and less for a rare gram.
    strength = excess**2 / ((counts + 2) * (n - counts + 2))
    best = np.argsort(-strength, kind="stable")[:_MOST_FEATURES]
    column_of = np.zeros(_BUCKETS, np.int16)
    column_of[seen[best]] = np.arange(1, len(best) + 1)
    columns = column_of[grams]
    features = np.zeros((len(answers), len(best) + 1))
    features[rows[columns > 0], columns[columns > 0]] = 1
    features[:, 1:] *= strength[best] / strength.max(initial=1e-12)
    features[:, 0] = 10  # large, so that the penalty spares it
    return features


def _fit(features: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Newton's method, with a penalty on the squared weights."""
    weights = np.zeros(features.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = _squash(features @ weights)
        curvature = (features.T * (chances * (1 - chances))) @ features + np.eye(len(weights))
        weights += np.linalg.solve(curvature, features.T @ (answers - chances) - weights)
    return weights


def _squash(scores: np.ndarray) -> np.ndarray:
    return np.asarray((1 + np.tanh(scores / 2)) / 2)
