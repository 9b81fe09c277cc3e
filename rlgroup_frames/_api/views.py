"""Results that display themselves, in a notebook and as text."""

from dataclasses import dataclass
from os.path import commonprefix

import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._queries.comparison import LEAST_SHARED
from rlgroup_frames._queries.groups import LoadedGroup
from rlgroup_frames._report import html, siblings, terminal
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._words import make_printable, pluralize

# The characters shown of a prompt, and how many of them may be a prefix shared with others.
_PROMPT_CHARS, _LEAD_IN = 44, 24


@dataclass(frozen=True, repr=False)
class Group(terminal.Shown):
    """One group's prompt, and its responses side by side. `Run.show` returns one.

    Print it, or display it in a notebook.
    """

    _group: LoadedGroup
    _most_chars: int

    def _draw(self, out: Console) -> None:
        siblings.print_group(out, self._group, self._most_chars)

    def _repr_html_(self) -> str:
        return html.render("notebook", view="group", found=self._group)


@dataclass(frozen=True, repr=False)
class Score(terminal.Shown):
    """How well a behavior agrees with your labels. `score` returns one.

    Attributes:
        figures: One row for precision and one for recall. `value` is `n_right` out of `n`, and
            `low` and `high` are its 95% Wilson interval.
        disagreements: The rollouts whose `value` and `label` disagree.
        n_unmeasured: How many labeled rollouts were left out, because they have no value.
    """

    figures: pl.DataFrame
    disagreements: pl.DataFrame
    n_unmeasured: int

    def _draw(self, out: Console) -> None:
        for caption, frame in self._list_tables():
            terminal.print_trimmed(out, Text(caption))
            terminal.print_table(out, frame, 44)
            out.print()

    def _repr_html_(self) -> str:
        return html.render("notebook", view="tables", tables=self._list_tables(), warning=None)

    def _list_tables(self) -> list[tuple[str, pl.DataFrame]]:
        caption = "Precision and recall against your labels, with 95% intervals."
        if self.n_unmeasured:
            caption += f" Not measured, and left out: {pluralize(self.n_unmeasured, 'rollout')}."
        wrong = self.disagreements.select("step", "rollout_id", "label", "value", "quote")
        shown = (
            f"The behavior and the labels disagree on {pluralize(len(wrong), 'rollout')}:",
            wrong.head(10),
        )
        return [(caption, self.figures), *([shown] if len(wrong) else [])]


@dataclass(frozen=True, repr=False)
class Comparison(terminal.Shown):
    """The differences between two sides, A and B. `compare` returns one.

    Attributes:
        summary: One row per split and measure, with B − A and its 95% interval. If too few prompts
            are shared, those are null, and `a` and `b` are means over each side's own prompts.
        prompts: One row per shared prompt, the largest change first.
        sides: One row per side and run, with the steps that it covers.
        warning: A caution if the sides cover different steps, share too few prompts or define a
            behavior differently. Otherwise None.
    """

    summary: pl.DataFrame
    prompts: pl.DataFrame
    sides: pl.DataFrame
    warning: str | None
    _note: str

    def _draw(self, out: Console) -> None:
        if self.warning:
            terminal.print_labeled(out, "WARNING", self.warning, "bold yellow")
            out.print()
        for caption, frame in self._list_tables():
            terminal.print_trimmed(out, Text(make_printable(caption)))
            terminal.print_table(out, frame, 44)
            out.print()

    def _repr_html_(self) -> str:
        return html.render(
            "notebook", view="tables", tables=self._list_tables(), warning=self.warning
        )

    def _list_tables(self) -> list[tuple[str, pl.DataFrame]]:
        tables = [("The steps that each side covers:", self.sides)]
        key = [name for name in ("split", "data_source") if name in self.summary]
        for names, rows in self.summary.group_by(key, maintain_order=True):
            shared, split = rows.select(pl.max("n_paired")).item(), " ".join(filter(None, names))
            a, b = rows.select("n_prompts_a", "n_prompts_b").row(0)
            prompts = f"{split} prompts".strip()
            paired = rows.drop_nulls("difference").drop(*key, "n_prompts_a", "n_prompts_b")
            if len(paired):
                caption = f"B − A over {shared:,} shared {prompts} (A has {a:,}, B has {b:,}), "
                caption += f"with 95% intervals. {self._note}"
                if shared < LEAST_SHARED:
                    caption += " With so few prompts, the result may not hold for other prompts."
                tables.append((caption, paired))
            if len(apart := rows.filter(pl.col("difference").is_null())):
                caption = f"Each side's mean over its own {prompts} (A has {a:,}, B has {b:,}). "
                caption += f"Too few are shared, so a gap may come from the prompts. {self._note}"
                tables.append((caption, apart.select("measure", "a", "b")))
        changed = (pl.col("reward_difference").abs() > 1e-9) | (pl.col("pass_rate_difference") != 0)
        ranked = self.summary.drop_nulls("difference")
        moved = self.prompts.filter(changed).join(
            ranked, "split", "semi", nulls_equal=True, maintain_order="left"
        )
        if moved.is_empty():
            return tables
        name = pl.coalesce("task_id", "prompt").fill_null("")
        others = pl.concat([moved.head(5), self.prompts.head(50)]).select(name).to_series()
        texts = [mask_secrets(text) for text in others]
        labels = pl.Series(
            "prompt", [_shorten_prompt(text, texts) for text in texts[: min(5, len(moved))]]
        )
        moved = moved.head(5).select(labels, "pass_rate_a", "pass_rate_b", "reward_a", "reward_b")
        return [*tables, ("The prompts that moved most:", moved)]


def _shorten_prompt(text: str, others: list[str]) -> str:
    """Shorten a prompt to the part where it first differs from the most similar of `others`."""
    if len(text) <= _PROMPT_CHARS:
        return text
    starts = (commonprefix([text, other]) for other in others if other != text)  # noqa: RUF071
    shared = max(map(len, starts), default=0)
    start = text.rfind("\n", 0, shared) + 1
    if shared - start > _LEAD_IN:
        start = text.find(" ", shared - _LEAD_IN, shared) + 1 or shared - _LEAD_IN
    rest = ("…" if start else "") + " ".join(text[start:].split())
    return rest if len(rest) <= _PROMPT_CHARS else rest[: _PROMPT_CHARS - 1] + "…"
