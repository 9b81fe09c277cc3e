"""Guess the model's answers by logistic regression on grams: hashed words and word pairs.

The guesses only narrow the intervals. `estimates.py` measures their error and corrects for it.
"""

import numpy as np
import polars as pl

_FOLDS = 5
_BUCKETS = 1 << 20
# Only the grams that correlate most with the answer become features.
_MOST_FEATURES = 150
_LEAST_OF_EACH_ANSWER = 5
_END_CHARS, _CLOSING_CHARS = 2000, 200
_NEWTON_STEPS = 8


def guess_answers(texts: pl.Series, answers: np.ndarray) -> np.ndarray:
    """Estimate each text's probability of YES. `answers` holds 1, 0, or NaN where it is unknown.

    The guesses are cross-validated, so none is fitted on its own text's answer.
    """
    is_known = ~np.isnan(answers)
    guesses = np.zeros(len(texts))
    if min((answers == 1).sum(), (answers == 0).sum()) < _LEAST_OF_EACH_ANSWER:
        return guesses
    rows, grams = _hash_grams(texts)
    folds = np.arange(len(texts)) % _FOLDS
    for fold in range(_FOLDS):
        is_training = is_known & (folds != fold)
        features = _choose_features(rows, grams, answers, is_training)
        weights = _fit(features[is_training], answers[is_training])
        guesses[folds == fold] = _sigmoid(features[folds == fold] @ weights)
    # Rescale to fit the answers best. Uninformative guesses become a constant.
    centered = guesses - guesses[is_known].mean()
    slope = centered[is_known] @ answers[is_known] / max((centered[is_known] ** 2).sum(), 1e-9)
    return np.asarray(np.clip(answers[is_known].mean() + max(slope, 0) * centered, 0, 1))


def _hash_grams(texts: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """List each distinct (text, gram) pair, as two arrays.

    The grams in a text's last characters are also hashed separately, as features of their own.
    """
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
    rows: np.ndarray, grams: np.ndarray, answers: np.ndarray, is_training: np.ndarray
) -> np.ndarray:
    """Build a row per text: an intercept, and each chosen gram scaled by its strength."""
    in_training, n = is_training[rows], is_training.sum()
    seen, places, counts = np.unique(grams[in_training], return_inverse=True, return_counts=True)
    excess = np.bincount(
        places, answers[rows[in_training]] - answers[is_training].mean(), len(seen)
    )
    # Proportional to the squared correlation with the answer, and shrunk for rare grams.
    strength = excess**2 / ((counts + 2) * (n - counts + 2))
    best = np.argsort(-strength, kind="stable")[:_MOST_FEATURES]
    column_of = np.zeros(_BUCKETS, np.int16)
    column_of[seen[best]] = np.arange(1, len(best) + 1)
    columns = column_of[grams]
    features = np.zeros((len(answers), len(best) + 1))
    features[rows[columns > 0], columns[columns > 0]] = 1
    features[:, 1:] *= strength[best] / strength.max(initial=1e-12)
    features[:, 0] = 10  # a large intercept feature, so that its weight is barely penalized
    return features


def _fit(features: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Fit logistic regression with an L2 penalty, by Newton's method."""
    weights = np.zeros(features.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = _sigmoid(features @ weights)
        curvature = (features.T * (chances * (1 - chances))) @ features + np.eye(len(weights))
        weights += np.linalg.solve(curvature, features.T @ (answers - chances) - weights)
    return weights


def _sigmoid(scores: np.ndarray) -> np.ndarray:
    return np.asarray((1 + np.tanh(scores / 2)) / 2)
