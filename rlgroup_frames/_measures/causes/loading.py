"""Load a bounded sample of the `tokens` table, and diagnose it."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.causes.diagnosis import Diagnosis, diagnose
from rlgroup_frames._measures.causes.pairs import FARTHEST, Pairs
from rlgroup_frames._secrets import MASK, find_secrets
from rlgroup_frames._transforms.frames import GROUP_KEY, IDENTITY
from rlgroup_frames._words import shorten

GAP = pl.col("trainer_logprob") - pl.col("sampler_logprob")
# The tokens that can be compared: those in the loss, with two finite log-probabilities.
COUNTS = (pl.col("in_loss") & GAP.is_finite()).fill_null(False)
_MOST_STEPS, _WORST_STEPS = 48, 4
_SAMPLED_TOKENS, _WORST_TOKENS, _WORST_ROLLOUTS = 200_000, 50_000, 30
# How vocabularies spell a space and a line break.
_SPELLED = str.maketrans("Ġ▁Ċ", "  \n")


@dataclass(frozen=True)
class Examined:
    # Rows of `tokens`, with their rollout's number in `rollout` and secrets masked.
    rows: pl.DataFrame
    # The tokens among them that can be compared.
    pairs: Pairs
    diagnosis: Diagnosis

    def list_rollouts(self) -> pl.DataFrame:
        """Each rollout's identity, and whether it shows the fault. Needs `diagnosis.affected`."""
        rows = self.rows.filter(COUNTS).with_columns(is_affected=pl.Series(self.diagnosis.affected))
        return rows.group_by(IDENTITY, maintain_order=True).agg(pl.col("is_affected").any())


def select_split(run_id: str, split: str | None) -> pl.Expr:
    return (pl.col("run_id") == run_id) & pl.col("split").eq_missing(split)


def load_tokens(t: Tables, run_id: str, split: str | None) -> pl.DataFrame:
    """The tokens of whole rollouts of one split: a sample over its steps, and the worst ones."""
    is_own = select_split(run_id, split)
    steps = t["mismatch"].filter(is_own, pl.col("n_tokens") > 0).sort("step").collect()
    spread = steps["step"].gather(
        np.linspace(0, len(steps) - 1, min(len(steps), _MOST_STEPS)).astype(int)
    )
    worst = t["rollout_mismatch"].filter(is_own).drop_nulls("mean_abs")
    worst = worst.top_k(_WORST_STEPS, by=["mean_abs", "step"]).select("step")
    step, in_sample = pl.col("step"), pl.col("in_sample")
    wanted = pl.concat([spread, worst.collect().to_series()])
    rows = (
        t["tokens"]
        .filter(step.is_in(wanted.implode()) | step.is_null(), is_own)
        .collect()
        .with_columns(
            in_sample & (step.is_in(spread.implode()) | step.is_null()),
            rollout=pl.struct(IDENTITY).rle_id().cast(pl.Int64),
        )
    )
    rollouts = rows.group_by("rollout", maintain_order=True).agg(
        in_sample.first(), n=pl.len(), error=GAP.abs().filter(COUNTS).mean()
    )
    stride = (pl.col("n").filter(in_sample).sum() / _SAMPLED_TOKENS).ceil().clip(1)
    is_worst = (pl.col("n").cum_sum() - pl.col("n") < _WORST_TOKENS) & (
        pl.int_range(pl.len()) < _WORST_ROLLOUTS
    )
    kept = (
        rollouts.drop_nulls("error")
        .with_columns(in_sample & ((in_sample.cum_sum() - 1) % stride == 0))
        .sort("error", descending=True, maintain_order=True)
        .filter(in_sample | is_worst)
    )
    return rows.drop("in_sample").join(
        kept["rollout", "in_sample"], "rollout", maintain_order="left"
    )


def examine(rows: pl.DataFrame) -> Examined:
    """Mask and diagnose the rows that `load_tokens` gives. They must not be empty."""
    rows = mask_tokens(rows)
    spelled = pl.col("token").rank("dense").cast(pl.Int64)
    counted = rows.filter(COUNTS).with_columns(
        text="token",
        sampler=pl.col("sampler_logprob").clip(-FARTHEST, FARTHEST),
        trainer=pl.col("trainer_logprob").clip(-FARTHEST, FARTHEST),
        step=pl.col("step").fill_null(0),
        source=pl.col("data_source").fill_null("").rank("dense").cast(pl.Int64) - 1,
        token=(pl.col("token_id") if rows["token_id"].count() else spelled).fill_null(-1),
    )
    place = pl.struct(*GROUP_KEY, "position", "token")
    is_new = place.is_first_distinct() | (pl.col("token") < 0) | pl.col("group_id").is_null()
    pairs = Pairs.from_frame(counted.with_columns(is_new=is_new))
    texts = dict(counted.unique("token", keep="first")["token", "text"].iter_rows())
    return Examined(rows, pairs, diagnose(pairs, lambda token: name_token(token, texts[token])))


def name_token(token_id: int | None, text: str | None) -> str:
    return f"id {token_id}" if text is None else repr(shorten(text, 40))


def mask_tokens(rows: pl.DataFrame) -> pl.DataFrame:
    """Mask the secrets in each rollout's text, even those that span several tokens.

    A secret's token ids are removed too, since they could be decoded.
    """
    if not rows["token"].count():
        return rows
    token_texts = rows["token"].fill_null("")
    ends = token_texts.str.len_chars().cast(pl.Int64).cum_sum().to_numpy()
    starts = np.concatenate([[0], ends[:-1]])
    texts = rows.with_columns(token_texts).group_by("rollout", maintain_order=True)
    is_secret, offset = np.zeros(len(rows), bool), 0
    for text in texts.agg(pl.col("token").str.join())["token"]:
        for start, end in find_secrets(text.translate(_SPELLED)):
            first = np.searchsorted(ends, offset + start, "right")
            is_secret[first : np.searchsorted(starts, offset + end)] = True
        offset += len(text)
    hidden = pl.lit(pl.Series(is_secret))
    return rows.with_columns(
        token=pl.when(hidden).then(pl.lit(MASK)).otherwise("token"),
        token_id=pl.when(~hidden).then("token_id"),
    )
