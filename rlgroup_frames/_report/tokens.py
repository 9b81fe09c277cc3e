"""Show the mismatch between sampler and trainer: in the terminal, in a notebook and as JSON."""

from bisect import bisect
from dataclasses import dataclass
from math import isfinite, log
from typing import Any, NamedTuple

import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._queries.tokens import Breakdown
from rlgroup_frames._report import html, terminal
from rlgroup_frames._secrets import MASK
from rlgroup_frames._words import (
    format_cell,
    format_number,
    format_share,
    list_some,
    make_printable,
    pluralize,
    shorten,
)

# A token's shade deepens at these ratios: NeMo RL's alarm, PPO's clip, and the usual cap.
_SHADES = [log(1.05), log(1.2), log(2)]
_COLORS = {
    "lower": ["", "black on #ffe3de", "black on #ffb0a3", "white on #c62f1e"],
    "higher": ["", "black on #dfecff", "black on #a5c8ff", "white on #1b5fc8"],
}
_MOST_SHOWN, _MOST_LISTED = 400, 5
_HEADINGS = {"n_tokens": "tokens", "mean_abs": "mean |gap|", "mean_gap": "mean gap"}
_HEADINGS |= {"error_share": "share of error", "removed": "error removed"}
# The options that messages name, as Python and as the shell spell them.
_FLAGS = {"`run_id=`": "--run", "`split=`": "--split", "`tokenizer=`": "--tokenizer"}
_FLAGS |= {"`full=True`": "--full", "`all_tokens=True`": "--all-tokens"}
# A larger k3 comes from a few outliers, so its exact value means nothing.
_LARGEST_K3 = 1000
_SHARES, _BAR = ["share of error", "error removed"], 12


class Piece(NamedTuple):
    """One token, as it is drawn."""

    text: str
    # Whether the trainer's value is `lower` or `higher`, or else `unused` outside the loss.
    side: str
    shade: int
    note: str


@dataclass(frozen=True, repr=False)
class Mismatch(Breakdown, terminal.Shown):
    """What `inspect_tokens` found. A gap is the trainer's log-probability minus the sampler's.

    Attributes:
        split: The split that was examined. `other_splits` lists the others that have tokens.
        left_out: What could not be compared in that split, or an empty string.
        cause: As in the evidence of `logprob-mismatch`. `finding` and `advice` are sentences.
        cures: A row per correction that was tried. `removed` is the share of the error that it
            removes, and `fits` says whether the errors have the pattern of its cause.
        by_step: The gaps of all rollouts, by bin of steps.
        by_position: The gaps in a sample, by position in the response.
        by_probability: The same, by the token's probability.
        by_token: The same, for the tokens that hold the most error.
        response: One rollout's rows of `tokens`, with each `gap`, and with secrets masked.
    """

    _is_full: bool = False
    _is_in_shell: bool = False

    def __repr__(self) -> str:
        return terminal.Shown.__repr__(self)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        values = {name: getattr(self, name) for name in Breakdown.__annotations__}
        return {
            name: value.to_dicts() if isinstance(value, pl.DataFrame) else value
            for name, value in values.items()
        }

    def _draw(self, out: Console) -> None:
        for label, text in self._summarize():
            terminal.print_labeled(out, label, text)
        for label, caption, frame in self._list_tables():
            out.print()
            terminal.print_labeled(out, label, caption)
            terminal.print_table(out, frame, figures=_SHARES, indent=True)
        out.print()
        key = "Red: the trainer's value is lower. Blue: it is higher. Dim: not in the loss."
        has_color = out.is_terminal and not out.no_color
        if not has_color:
            key = "⟦Brackets⟧ mark a probability ratio beyond 1.2."
        terminal.print_labeled(out, "Response", f"{self._describe_response()} {key}")
        shaded = Text()
        for piece in list_pieces(self._choose_window()):
            is_marked = piece.shade > 1 and not has_color
            style = "dim" if piece.side == "unused" else _COLORS[piece.side][piece.shade]
            shaded.append(f"⟦{piece.text}⟧" if is_marked else piece.text, style)
        terminal.print_labeled(out, "", shaded)
        out.print()
        worst = self._list_worst()
        terminal.print_table(out, worst, indent=True)

    def _repr_html_(self) -> str:
        return html.render(
            "tokens",
            summary=self._summarize(),
            tables=self._list_tables(),
            about=self._describe_response(),
            pieces=list_pieces(self._choose_window()),
            worst=self._list_worst(),
        )

    def _summarize(self) -> list[tuple[str, str]]:
        n = pl.col("n_tokens")
        total, mean = self.by_step.select(n.sum(), (pl.col("mean_abs") * n).sum() / n.sum()).row(0)
        size = (
            f"{shorten(self.run_id, 80)}: the mean absolute gap is {format_number(mean)} over "
            f"{pluralize(total, 'token')}. A gap is the trainer's log-probability minus the "
            "sampler's."
        )
        if self.other_splits:
            size += self._name_options(
                f" This is the split {self.split}; `split=` shows {list_some(self.other_splits)}."
            )
        lines = {"Run": size, "Left out": self.left_out, "Cause": f"{self.cause}. {self.finding}"}
        return [(label, text) for label, text in (lines | {"Do": self.advice}).items() if text]

    def _name_options(self, text: str) -> str:
        return spell_as_flags(text) if self._is_in_shell else text

    def _list_tables(self) -> list[tuple[str, str, pl.DataFrame]]:
        sampled, total = self.by_position["n_tokens"].sum(), self.by_step["n_tokens"].sum()
        of = "" if sampled == total else f", in a sample of {sampled:,} tokens"
        steps = self.by_step.drop("split")
        if (steps["k3"] > _LARGEST_K3).any():
            k3 = [
                f"over {_LARGEST_K3:,}" if v > _LARGEST_K3 else format_number(v)
                for v in steps["k3"]
            ]
            steps = steps.with_columns(k3=pl.Series(k3))
        fits = pl.when("fits").then(pl.lit("yes")).otherwise(pl.lit("no"))
        tables = [
            (
                "Tried",
                "Corrections. One identifies the cause only if the errors also have its pattern.",
                self.cures.with_columns(fits=fits).rename(
                    {"cure": "correction", "fits": "pattern"}
                ),
            ),
            ("Step", "Over all rollouts. k1 and k3 estimate the KL divergence.", steps),
            ("Position", f"By position in the response{of}.", self.by_position),
            ("Rarity", f"By the token's probability{of}.", self.by_probability),
            ("Token", f"The tokens with the most error{of}.", self.by_token),
        ]
        return [(label, caption, _format(frame)) for label, caption, frame in tables if len(frame)]

    def _choose_window(self) -> pl.DataFrame:
        """The tokens to show: for a long response, those around the worst token."""
        if self._is_full:
            return self.response
        worst = self.response.select(_SIZE.arg_max()).item() or 0
        start = max(0, min(worst - _MOST_SHOWN // 2, len(self.response) - _MOST_SHOWN))
        return self.response.slice(start, _MOST_SHOWN)

    def _describe_response(self) -> str:
        first, window = self.response.row(0, named=True), self._choose_window()
        step = "" if first["step"] is None else f", step {first['step']}"
        mean = self.response.select(_SIZE.mean()).item()
        text = (
            f"{shorten(first['rollout_id'] or '', 80)}{step}: mean absolute gap "
            f"{format_number(mean)}."
        )
        if len(window) < len(self.response):
            text += f" These are {len(window)} of its {len(self.response):,} tokens;"
            text += " `full=True` shows all."
        if not self.response["token"].count() and self.response["token_id"].count():
            text += " These are token ids; `tokenizer=` gives their text."
        return self._name_options(text)

    def _list_worst(self) -> pl.DataFrame:
        worst = self.response.filter(_SIZE.is_not_null())
        worst = worst.sort(_SIZE, descending=True, maintain_order=True).head(_MOST_LISTED)
        names = [
            _spell(row).strip() if row["token"] is None else repr(shorten(row["token"], 40))
            for row in worst.iter_rows(named=True)
        ]
        values = {"sampler": "sampler_logprob", "trainer": "trainer_logprob", "gap": "gap"}
        return worst.select("position", token=pl.Series(names, dtype=pl.String), **values)


_SIZE = pl.when(pl.col("in_loss") & pl.col("gap").is_finite()).then(pl.col("gap").abs())


def list_pieces(tokens: pl.DataFrame) -> list[Piece]:
    """How to draw rows of `tokens`. They must be masked, and have a `gap`."""
    pieces: list[Piece] = []
    for row in tokens.iter_rows(named=True):
        gap, text = row["gap"], _spell(row)
        if text == MASK and pieces and pieces[-1].text == MASK:
            continue
        sampler, trainer = format_cell(row["sampler_logprob"]), format_cell(row["trainer_logprob"])
        note = f"position {row['position']}: sampler {sampler}, trainer {trainer}"
        if gap is None or not row["in_loss"]:
            pieces.append(Piece(text, "unused", 0, note))
        else:
            shade = bisect(_SHADES, abs(gap)) if isfinite(gap) else len(_SHADES)
            pieces.append(Piece(text, "higher" if gap > 0 else "lower", shade, note))
    return pieces


def spell_as_flags(text: str) -> str:
    """A message of `inspect_tokens`, with its options as the command takes them."""
    for option, flag in _FLAGS.items():
        text = text.replace(option, flag)
    return text


def _spell(row: dict[str, Any]) -> str:
    if row["token"] is not None:
        return make_printable(row["token"]).replace("\n", "↵\n")
    return "· " if row["token_id"] is None else f"{row['token_id']} "


def _format(frame: pl.DataFrame) -> pl.DataFrame:
    """Shares as percentages, and a bar beside each mean."""
    shares = [name for name in ("error_share", "removed") if name in frame]
    frame = frame.with_columns(pl.Series(n, [format_share(v) for v in frame[n]]) for n in shares)
    frame = frame.with_columns(pl.col(pl.Float64).round_sig_figs(3))
    if "mean_abs" in frame:
        lengths = (_BAR * frame["mean_abs"] / frame["mean_abs"].max()).fill_nan(0).round()
        bars = pl.Series(" ", ["█" * int(n) for n in lengths])
        frame = frame.insert_column(frame.columns.index("mean_abs") + 1, bars)
    return frame.rename(_HEADINGS, strict=False)
