"""Results that display themselves, in a notebook and as text."""

from collections.abc import Callable
from dataclasses import dataclass
from io import StringIO

import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._explore.groups import Group
from rlgroup_frames._report import html, terminal
from rlgroup_frames._words import printable


def as_text(draw: Callable[[Console], None]) -> str:
    text = StringIO()
    draw(Console(file=text, width=100, force_terminal=False, force_jupyter=False, highlight=False))
    return text.getvalue().rstrip()


@dataclass(frozen=True, repr=False)
class GroupView:
    """One group: its prompt, and its responses side by side."""

    _group: Group

    def __repr__(self) -> str:
        return as_text(lambda out: terminal.group(out, self._group, 1200))

    def _repr_html_(self) -> str:
        return html.render("notebook", view="group", found=self._group)


@dataclass(frozen=True, repr=False)
class Comparison:
    """`summary` has a row per split and measure; `prompts` has one per shared prompt."""

    summary: pl.DataFrame
    prompts: pl.DataFrame
    _note: str

    def __repr__(self) -> str:
        def draw(out: Console) -> None:
            for caption, frame in self._tables():
                terminal.trimmed(out, Text(printable(caption)))
                terminal.table(out, frame, 44)
                out.print()

        return as_text(draw)

    def _repr_html_(self) -> str:
        return html.render("notebook", view="tables", tables=self._tables())

    def _tables(self) -> list[tuple[str, pl.DataFrame]]:
        tables = []
        for (split,), rows in self.summary.group_by("split", maintain_order=True):
            shared = self.prompts["split"].eq_missing(split).sum()
            a, b = rows.select("n_prompts_a", "n_prompts_b").row(0)
            caption = (
                f"B − A over {shared:,} shared {split or ''} prompts (A has {a:,}, B has {b:,})"
            )
            caption = f"{caption}, with 95% intervals. {self._note}".replace("  ", " ")
            tables.append((caption, rows.drop("split", "n_prompts_a", "n_prompts_b")))
        changed = (pl.col("reward_difference").abs() > 1e-9) | (pl.col("pass_rate_difference") != 0)
        moved = (
            self.prompts.filter(changed)
            .head(5)
            .select(
                pl.coalesce("task_id", "prompt").alias("prompt"),
                "pass_rate_a",
                "pass_rate_b",
                "reward_a",
                "reward_b",
            )
        )
        return [*tables, *[("The prompts that moved most:", moved)] * bool(len(moved))]
