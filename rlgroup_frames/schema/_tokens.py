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

# A run keeps all its tokens if it has at most FEW_TOKENS, and no log file exceeds FEW_BYTES.
FEW_TOKENS, FEW_BYTES = 200_000, 10_000_000
# Otherwise each step keeps a sample of tokens, and the rollouts with the largest mismatch.
TOKENS_PER_STEP, WORST_PER_STEP = 20_000, 2

# With d = trainer − sampler log-probability, over the loss tokens that have a finite d.
SUMS = {
    "n_tokens": (
        INT,
        "Tokens in the loss whose sampler and trainer log-probabilities are both finite.",
    ),
    "n_non_finite": (
        INT,
        "Tokens in the loss with a NaN or infinite log-probability. The other columns "
        "leave them out.",
    ),
    "sum_gap": (FLOAT, "The sum of d, which is the log of the sequence's ratio."),
    "sum_abs": (FLOAT, "The sum of abs(d)."),
    "sum_k3": (FLOAT, "The sum of exp(d) − 1 − d."),
    "sum_weight": (FLOAT, "The sum of the capped ratios."),
    "sum_weight_squared": (FLOAT, "The sum of the squared capped ratios."),
    "n_outside": (INT, "Tokens whose ratio is out of bounds."),
}
_UNPAIRED = {
    "is_unpaired": (BOOL, "Whether its lists differ in length for no known reason."),
    "surplus": (INT, "If so, the trainer's list length minus the sampler's."),
}
_MEANS = {
    "k3": (
        FLOAT,
        "The mean of exp(d) − 1 − d, an estimate of KL divergence. d is capped at 80, so "
        "one placeholder value can still make it huge.",
    ),
    "mean_abs": (FLOAT, "The mean of abs(d)."),
}

OF_TOKENS = {
    "tokens": Table(
        "One generated token. A large log keeps only a sample of rollouts, and those with "
        "the largest mismatch",
        {
            **ROLLOUT,
            "position": (INT, "The token's position after the prompt, from 0."),
            "token_id": (INT, "The token's ID."),
            "token": (TEXT, "The token's text, if logged."),
            "sampler_logprob": (FLOAT, "The sampler's log-probability. Null if not logged."),
            "trainer_logprob": (
                FLOAT,
                "The trainer's log-probability, before the update. Null if not logged.",
            ),
            "in_loss": (BOOL, "Whether the token counts in the loss. True if no mask is logged."),
            "in_sample": (
                BOOL,
                "False if the rollout was kept only for its large mismatch. Filter on this for "
                "unbiased statistics.",
            ),
            "turn": (
                INT,
                "The turn, if the log has a row per turn. `position` restarts in each turn.",
            ),
            **DATA_SOURCE,
            **SOURCE,
        },
    ),
    "mismatch": Table(
        "How far the sampler's and the trainer's log-probabilities differ in one step, "
        "over all tokens in the loss",
        {
            **STEP,
            "n_rollouts": (INT, "Rollouts with at least one token in `n_tokens`."),
            "n_tokens": SUMS["n_tokens"],
            "k1": (FLOAT, "The mean of −d, where d is trainer − sampler log-probability."),
            **_MEANS,
            "ess": (
                FLOAT,
                "The effective sample size as a share of `n_tokens`, with the weights exp(d) "
                "capped at 2.",
            ),
            "masked_token_share": (FLOAT, "The share of tokens with exp(d) outside 0.5 to 2."),
            "masked_sequence_share": (FLOAT, "The share of rollouts with exp(sum of d) above 3."),
            "n_non_finite": SUMS["n_non_finite"],
            "n_unpaired": (
                INT,
                "Rollouts left out because their sampler and trainer lists differ in length.",
            ),
        },
    ),
}
# What is stored beside a part, for each of its rows that has per-token lists.
TOKEN_FIGURES = {
    "row": (INT, "The stored row."),
    "length": (INT, "The number of tokens."),
    "draw": (pl.UInt64(), "A hash of the row. The sample takes the rows with the lowest."),
    **SUMS,
    **_UNPAIRED,
}
# These are null unless `tokens` may need the row.
TOKEN_LISTS = {
    "token_ids": (pl.Binary(), "A JSON list."),
    "texts": (pl.Binary(), "A JSON list."),
    "in_loss": (pl.Binary(), "A byte for each token."),
    "sampler": (pl.Binary(), "A little-endian double per token. +inf means null."),
    "trainer": (pl.Binary(), "Encoded like `sampler`."),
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
