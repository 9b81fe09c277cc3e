"""The tables about single tokens, and about how far sampler and trainer disagree on them."""

import polars as pl

from rlgroup_frames.schema._columns import (
    BOOL,
    DATA_SOURCE,
    FLOAT,
    INT,
    ROLLOUT,
    SOURCE,
    STEP,
    TEXT,
    Table,
)

# A run keeps all its tokens if its logs have at most this many, and none is larger than that.
FEW_TOKENS, FEW_BYTES = 200_000, 10_000_000
# Otherwise each step keeps a sample of about this many tokens, and that many of its worst rollouts.
TOKENS_PER_STEP, WORST_PER_STEP = 20_000, 2

# With d = trainer − sampler log-probability, over the loss tokens that have a finite d.
SUMS = {
    "n_tokens": (INT, "Loss tokens with a finite log-probability on both sides."),
    "n_non_finite": (INT, "Loss tokens with NaN or an infinity on a side. No figure has them."),
    "sum_gap": (FLOAT, "The sum of d, which is the log of the sequence's ratio."),
    "sum_abs": (FLOAT, "The sum of abs(d)."),
    "sum_k3": (FLOAT, "The sum of exp(d) − 1 − d."),
    "sum_weight": (FLOAT, "The sum of the capped ratios."),
    "sum_weight_squared": (FLOAT, "The sum of their squares."),
    "n_outside": (INT, "Tokens whose ratio is out of bounds."),
}
_UNPAIRED = {
    "is_unpaired": (BOOL, "Whether its lists differ in length for no known reason."),
    "surplus": (INT, "If so, the length of the trainer's list less that of the sampler's."),
}
_MEANS = {
    "k1": (FLOAT, "The mean of −d, where d is trainer − sampler log-probability."),
    "k3": (FLOAT, "The mean of exp(d) − 1 − d, with d capped at 80."),
    "mean_abs": (FLOAT, "The mean of abs(d)."),
}

OF_TOKENS = {
    "tokens": Table(
        "One generated token. A large log keeps those of a sample and of its worst rollouts",
        {
            **ROLLOUT,
            "position": (INT, "Its zero-based place after the prompt."),
            "token_id": (INT, "Its ID."),
            "token": (TEXT, "Its text, where the log has that."),
            "sampler_logprob": (FLOAT, "The sampler's log-probability. Null if not logged."),
            "trainer_logprob": (FLOAT, "The trainer's, before the update. Null if not logged."),
            "in_loss": (BOOL, "Whether the loss mask covers it. True without a mask."),
            "in_sample": (
                BOOL,
                "False if its rollout is here only as one of its step's worst. "
                "Filter on this for unbiased figures.",
            ),
            "turn": (INT, "Its turn, where the log has a row per turn. `position` starts anew."),
            **DATA_SOURCE,
            **SOURCE,
        },
    ),
    "mismatch": Table(
        "Sampler against trainer in one step, over the loss tokens of all its rollouts",
        {
            **STEP,
            "n_rollouts": (INT, "Rollouts with a token that counts."),
            "n_tokens": SUMS["n_tokens"],
            **_MEANS,
            "ess": (FLOAT, "The effective sample size, as a share, with exp(d) capped at 2."),
            "masked_token_share": (FLOAT, "The share of tokens with exp(d) outside 0.5 to 2."),
            "masked_sequence_share": (FLOAT, "The share of rollouts with exp(sum of d) above 3."),
            "n_non_finite": SUMS["n_non_finite"],
            "n_unpaired": (INT, "Rollouts left out because their lists differ in length."),
        },
    ),
}
# What is stored beside a part, for each of its rows that has per-token lists.
TOKEN_FIGURES = {
    "row": (INT, "The stored row."),
    "length": (INT, "Its tokens."),
    "draw": (pl.UInt64(), "A digest of it. The sample takes the lowest."),
    **SUMS,
    **_UNPAIRED,
}
# These are null unless `tokens` may need the row.
TOKEN_LISTS = {
    "token_ids": (pl.Binary(), "A JSON list."),
    "texts": (pl.Binary(), "A JSON list."),
    "in_loss": (pl.Binary(), "A byte for each token."),
    "sampler": (pl.Binary(), "A little-endian double for each. +inf stands for null."),
    "trainer": (pl.Binary(), "The same."),
    "branches": (pl.Binary(), "JSON that says where a trainer's later values belong."),
}
STORED_TOKENS = Table("One stored row with per-token lists", TOKEN_FIGURES | TOKEN_LISTS)

BEHIND_TOKENS = {
    "token_rows": Table(
        "One stored row with per-token lists, after updates",
        TOKEN_FIGURES | {"update_rows": (pl.List(INT), "The updates that have lists for it.")},
    ),
    "rollout_mismatch": Table(
        "One rollout with log-probabilities from both sampler and trainer",
        {
            **ROLLOUT,
            **DATA_SOURCE,
            **SOURCE,
            **_MEANS,
            **SUMS,
            **_UNPAIRED,
            "response_row": (INT, "The stored row that holds its response."),
        },
    ),
}
