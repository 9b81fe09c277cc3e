"""What `ask` found, as text and as JSON."""

from dataclasses import dataclass, fields
from typing import Any

import polars as pl
from rich.console import Console

from rlgroup_frames._report import terminal
from rlgroup_frames._words import format_share, pluralize, shorten

# Above this share of unusable replies, the rate comes with a warning.
_MOST_UNUSABLE = 0.05
# With this many answers and no NO, the model may be agreeing with anything.
_SUSPECT_AGREEMENT = 10
_MOST_RUNS, _EXAMPLES = 8, {"YES": 3, "NO": 1}


@dataclass(frozen=True, repr=False)
class Asked(terminal.Shown):
    """What `ask` found. Every interval is a 95% one.

    Attributes:
        rate: The share of all `n_rollouts` for which the model would say YES, from `low` to `high`.
        n_cached: Replies that needed no request.
        n_shortened: Rollouts that were not sent whole.
        last_failure: Why the last request that got no reply failed.
        runs: A row per run and split, with its `rate` and its `effect`. Among pairs of siblings
            with different rewards, that is the rate in the better one minus the rate in the worse.
        steps: A row per run, split and bin of steps, with its `rate`.
        answers: A row per sampled rollout, with the model's `answer` and `reason`. The answer is
            null if the reply was unusable, and the reason too if none came.
    """

    name: str
    question: str
    model: str
    rate: float
    low: float
    high: float
    n_rollouts: int
    n_cached: int
    n_shortened: int
    last_failure: str | None
    runs: pl.DataFrame
    steps: pl.DataFrame
    answers: pl.DataFrame

    @property
    def n_unusable(self) -> int:
        """Sampled rollouts without a YES or NO. They count as neither."""
        return self.answers["answer"].null_count()

    @property
    def warning(self) -> str | None:
        """Why the rate may be biased, or None."""
        n, n_yes = len(self.answers), int(self.answers["answer"].sum())
        if n_yes == n >= _SUSPECT_AGREEMENT:
            return (
                "Every answer is YES. A weak model agrees with any question, so test it with a "
                "question whose answer is NO."
            )
        if self.n_unusable <= _MOST_UNUSABLE * n:
            return None
        return (
            f"The rate may be biased: {self.n_unusable:,} of {n:,} rollouts got no usable reply, "
            f"and may differ from the rest. The sample's rate is {format_share(n_yes / n)} "
            "if they are "
            f"all NO, and {format_share((n_yes + self.n_unusable) / n)} if they are all YES."
        )

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints: everything except `answers`."""
        tables = {"runs": self.runs.to_dicts(), "steps": self.steps.to_dicts()}
        plain = [field.name for field in fields(self) if field.type is not pl.DataFrame]
        return {
            **{name: getattr(self, name) for name in plain},
            "n_asked": len(self.answers),
            "n_yes": self.answers["answer"].sum(),
            "n_unusable": self.n_unusable,
            "warning": self.warning,
            **tables,
        }

    def _draw(self, out: Console) -> None:
        terminal.print_labeled(out, "Question", self.question)
        terminal.print_labeled(out, "Asked", self._describe_asking())
        if self.warning:
            terminal.print_labeled(out, "WARNING", self.warning, "bold yellow")
        whole = _describe_rate({"rate": self.rate, "low": self.low, "high": self.high})
        terminal.print_labeled(out, "Rate", f"{whole}, as this model judges. Intervals are 95%.")
        parts = self.runs.filter(pl.col("n_answers") > 0)
        for part in parts.head(_MOST_RUNS).iter_rows(named=True):
            self._draw_run(out, part)
        if len(parts) > _MOST_RUNS:
            terminal.print_labeled(out, "", f"--json has {len(parts) - _MOST_RUNS:,} more.")
        out.print()
        for word, most in _EXAMPLES.items():
            for row in self.answers.filter(answer=word == "YES").head(most).iter_rows(named=True):
                step = "" if row["step"] is None else f", step {row['step']}"
                reason = shorten(" ".join(row["reason"].split()), 300)
                terminal.print_labeled(
                    out, word, f"{shorten(row['rollout_id'], 80)}{step}: {reason}"
                )
        saved = f"The table `marks` has each answer and its reason, under the name {self.name!r}."
        terminal.print_labeled(out, "Saved", saved)

    def _describe_asking(self) -> str:
        n, n_yes = len(self.answers), int(self.answers["answer"].sum())
        text = (
            f"{self.model}, about {n:,} of {pluralize(self.n_rollouts, 'rollout')}: {n_yes:,} YES, "
            f"{n - n_yes - self.n_unusable:,} NO, {self.n_unusable:,} unusable."
        )
        if self.n_cached:
            text += f" {self.n_cached:,} came from the cache."
        if self.n_shortened:
            text += f" The model saw {self.n_shortened:,} only in part (--max-chars)."
        if n_failed := self.answers["reason"].null_count():
            text += f" Run it again to retry the {n_failed:,} that failed: {self.last_failure}"
        return text

    def _draw_run(self, out: Console, part: dict[str, Any]) -> None:
        if len(self.runs) > 1:
            out.print()
            title = ", ".join(filter(None, (part["run_id"], part["split"])))
            answers = pluralize(part["n_answers"], "answer")
            terminal.print_labeled(out, "Run", f"{title}: {_describe_rate(part)}, from {answers}.")
        if part["split"] != "validation":
            terminal.print_labeled(out, "Reward", _describe_effect(part))
        own = (pl.col(name).eq_missing(part[name]) for name in ("run_id", "split"))
        if len(bins := self.steps.filter(*own)) > 1:
            cells = [
                (_describe_steps(row), row["n_answers"], _describe_rate(row))
                for row in bins.iter_rows(named=True)
            ]
            frame = pl.DataFrame(cells, ["steps", "answers", "rate"], orient="row")
            terminal.print_table(out, frame, indent=True)


def _describe_rate(row: dict[str, Any]) -> str:
    if row["rate"] is None:
        return "–"
    return (
        f"{format_share(row['rate'])} ({format_share(row['low'])} to {format_share(row['high'])})"
    )


def _describe_steps(row: dict[str, Any]) -> str:
    return " to ".join(map(str, dict.fromkeys([row["first_step"], row["last_step"]])))


def _describe_effect(part: dict[str, Any]) -> str:
    if part["effect"] is None:
        return "Cannot be judged. Too few answers are from groups whose rewards differ."
    low, high = part["effect_low"], part["effect_high"]
    verdict = "Rewarded" if low > 0 else "Penalized" if high < 0 else "Unclear"
    value, low, high = (f"{round(100 * share):+}" for share in (part["effect"], low, high))
    return (
        f"{verdict}. Of two siblings, the rate in the better one minus the rate in the worse is "
        f"{value} points ({low} to {high})."
    )
