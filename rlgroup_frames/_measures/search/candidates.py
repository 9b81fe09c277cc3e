"""Build the measures that are specific to one log, from its fields, tags, answers and tools."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._measures.base import Kind, Measure
from rlgroup_frames._measures.search.blanks import measure_blanks
from rlgroup_frames._measures.search.fields import Field
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array, correlate, find_most_common
from rlgroup_frames._transforms.frames import finite
from rlgroup_frames._words import format_number, shorten

_MOST_LEVELS, _MOST_MARKERS = 32, 12
_LINE_BREAK = re.compile(r"\s*\n\s*")
_MARKER = r"<[|｜][^<>\s]{1,30}[|｜]>|</?[A-Za-z_][\w-]{0,24}>|\[/?[A-Z_]{3,16}\]"
# Repeating or nesting these HTML tags is normal.
_HTML = {"br", "hr", "p", "div", "span", "ul", "ol", "li", "td", "blockquote", "section"}
_TEMPLATE = "Print one prompt and response as tokens, and compare them with the chat template."


def make_measure(
    name: str, value: pl.Expr, kind: Kind, *sources: str, says: str = "", **options: Any
) -> Measure:
    """A measure for this log only. Its name is also what it `says`, unless that is given."""
    return Measure(name, value, kind, says or name, sources=sources, **options)


def list_levels(field: Field) -> list[tuple[str, pl.Expr]]:
    """A clause and a test for each value of a label, or of a number with few whole values."""
    given = field.values.drop_nulls()
    counts = given.value_counts(name="n").sort("n", given.name, descending=[True, False])
    values = counts.to_series(0).head(_MOST_LEVELS).to_list()
    if field.holds == "label":
        spell = [f'"{shorten(_LINE_BREAK.sub(" ", value), 60)}"' for value in values]
    elif given.dtype == pl.Boolean:
        spell = [str(value).lower() for value in values]
    elif field.holds == "number" and (
        len(values) == 2 or (len(counts) <= 16 and all(value % 1 == 0 for value in values))
    ):
        spell = [format_number(value) for value in values]
    else:
        return []
    return [
        (f"{field.name} is {words}", field.value == value)
        for words, value in zip(spell, values, strict=True)
    ]


def measure_field(sample: Sample, field: Field, *, is_arbitrary: bool) -> Iterator[Measure]:
    """The measures of one field: whether it is missing, its common values, and its outliers."""
    value, source = field.value, field.source
    if source == "length" and field.values.drop_nulls().n_unique() <= 2:
        return  # this only repeats the built-in measure `cut off`
    if field.holds == "number" and _is_cyclic_counter(sample, sample.values(value)):
        return
    yield from measure_blanks(sample, field)
    is_counter = field.holds == "number" and is_clock(sample, sample.values(value))
    if (levels := list_levels(field)) and not (is_counter and len(levels) > 2):
        # With two values, a flag for the rarer one is enough.
        flagged = levels[1:] if len(levels) == 2 else levels
        if (
            len(levels) > 2
            and field.holds == "number"
            and not (is_arbitrary or is_code(field.values))
        ):
            # For a count, only the lowest and the highest value get a flag.
            ends = {
                f"{field.name} is {format_number(end)}"
                for end in field.values.drop_nulls().sort()[[0, -1]]
            }
            flagged = [level for level in levels if level[0] in ends]
        for says, test in flagged:
            yield make_measure(says, test, "field", source, field.name)
    if field.holds == "number" and field.values.drop_nulls().n_unique() > 2:
        yield from _measure_number(sample, field, has_levels=bool(levels))
    if field.holds != "label" and 4 * field.values.n_unique() > sample.n and source != "length":
        is_repeated = pl.when(value.is_not_null()).then(pl.len().over("group", value) > 1)
        yield make_measure(
            f"siblings have the same value of {field.name}", is_repeated, "shape", source
        )


def is_code(values: pl.Series) -> bool:
    """Whether the values are a few whole numbers far apart, as exit codes are."""
    distinct = values.cast(pl.Float64).drop_nans().drop_nulls().unique().sort().to_numpy()
    return 1 < len(distinct) <= 16 and not (distinct % 1).any() and np.diff(distinct).max() > 8


def is_clock(sample: Sample, values: Array) -> bool:
    """Whether a field is a clock, a counter or a schedule, and so only follows the step."""
    link = abs(correlate(values, sample.step.astype(float)))
    # A per-rollout value may grow steadily too, but unlike a schedule it differs among siblings.
    is_schedule = link > 0.9 and not np.abs(sample.center(values)).max() > 1e-9 * np.nanstd(values)
    return link > 0.99 or is_schedule or is_step_counter(sample, values)


def _is_cyclic_counter(sample: Sample, values: Array) -> bool:
    """Whether a field goes 0, 1, 2, 0, 1, 2 through a log with one rollout in each step."""
    if len(np.unique(sample.step)) < sample.n or not np.ptp(values) >= 2:
        return False
    return bool((np.diff(values[np.argsort(sample.step)]) % (np.ptp(values) + 1) == 1).all())


def is_step_counter(sample: Sample, values: Array) -> bool:
    """Whether a field is a counter that stays near the step, such as a weights version."""
    known, extent = np.isfinite(values), np.ptp(sample.step)
    return bool(
        correlate(values, sample.step.astype(float)) > 0.6
        and (values[known] % 1 == 0).all()
        and np.ptp(values[known]) > 0.3 * extent
        and np.median(np.abs(values - sample.step)[known]) < 0.3 * extent
    )


def _measure_number(sample: Sample, field: Field, *, has_levels: bool) -> Iterator[Measure]:
    name, source, values = field.name, field.source, sample.values(field.value)
    if np.isfinite(values).sum() < 16:
        return
    if is_step_counter(sample, values):
        lag, lags = pl.col("step") - field.value, (sample.step - values)[np.isfinite(values)]
        far = 2 * np.quantile(lags, 0.6) + 4
        lag = pl.when(~pl.col("is_validation")).then(lag)
        yield make_measure(f"the lag of {name} behind the step", lag, "field", source, is_mean=True)
        says = (
            f"{name} is over {far:.0f} behind the step, where "
            f"{find_most_common(lags)[0]:.0f} is usual"
        )
        advice = "See whether these rollouts come from old weights, as after a resume or a stall."
        yield make_measure(says, lag > far, "rule", source, advice=advice)
        return
    if is_clock(sample, values):
        return
    if source != "length":
        yield make_measure(name, field.value, "field", source, name, is_mean=True)
        yield from _find_stuck(sample, field, values)
    if source == "length":
        yield from _find_hidden_limit(sample, field, values)
    if not has_levels and source != "advantage":
        may_pile = field.origin == "component"  # components pile up by design
        yield from find_oddities(name, field.value, values, "field", source, may_pile=may_pile)


def _find_hidden_limit(sample: Sample, field: Field, values: Array) -> Iterator[Measure]:
    """Flag lengths that pile up at a split's maximum, but are not marked as cut off."""
    for rows in (sample.in_training, sample.in_validation):
        own = values[rows & np.isfinite(values)]
        if len(np.unique(own)) < 12:
            continue
        limit = float(own.max())
        near = np.unique(own[(own < limit) & (own > 0.8 * limit)], return_counts=True)[1]
        if (own == limit).sum() >= max(10, 4 * near.max(initial=0)):
            yield make_measure(
                f"the response stops at exactly {format_number(limit)} tokens, unmarked as cut off",
                (field.value == limit) & ~pl.col("cut_off").fill_null(False),
                "defect",
                "length",
                advice="See whether the finish reason is lost, so that cut-off responses escape "
                "their mask or penalty.",
            )


def _find_stuck(sample: Sample, field: Field, values: Array) -> Iterator[Measure]:
    """Flag rows in which a number is stuck at one value, though it otherwise follows the length."""
    level, n = find_most_common(values[np.isfinite(values)])
    is_stuck = values == level
    others = np.where(is_stuck, np.nan, values)
    if n < 10 or level > 0 or correlate(others, sample.length) < 0.8:
        return
    # For the shortest responses, such a low value is expected.
    if np.nanmedian(sample.length[is_stuck]) > np.nanquantile(sample.length, 0.2):
        says = f"{field.name} is {format_number(level)}, though it otherwise follows the length"
        yield make_measure(says, field.value == level, "rule", field.source)


def find_oddities(
    name: str, value: pl.Expr, values: Array, kind: Kind, source: str, *, may_pile: bool = False
) -> Iterator[Measure]:
    """Flags for a number: a pile-up at one value, values above such a cap, and far outliers."""
    # To Polars, NaN is above every number.
    value, values = finite(value.cast(pl.Float64)), values[np.isfinite(values)]
    if len(values) < 30:
        return
    distinct, counts = np.unique(values, return_counts=True)
    for place in np.argsort(-counts, kind="stable")[: 3 if len(distinct) >= 12 else 0]:
        level, n = float(distinct[place]), counts[place]
        near = np.delete(counts[max(place - 5, 0) : place + 6], min(place, 5))
        if n < max(8, 0.01 * len(values), 5 * near.mean(), 2.5 * near.max()):
            continue
        # Lengths of templated prompts pile up too, but only a limit piles them at the maximum.
        is_odd = level != 0 and len(distinct) > 25 and not may_pile
        is_odd &= source != "prompt" or level == distinct[-1]
        if source != "length":
            top = ", as if capped there" if level == distinct[-1] else ""
            says = f"{name} is exactly {format_number(level)}{top}"
            yield make_measure(says, value == level, kind, source, is_odd=is_odd)
        beyond = (values > level).sum()
        is_limit = level > 1 and not (distinct % 1).any() and source != "prompt"
        if is_limit and 0 < beyond < min(0.1 * len(values), 3 * n):
            says = f"{name} exceeds its usual limit of {format_number(level)}"
            advice = "Find how these rollouts got past the limit that holds for the others."
            yield make_measure(says, value > level, "rule", source, advice=advice)
    low, high = np.quantile(values, [0.1, 0.9])
    usual = f"its usual {format_number(low)} to {format_number(high)}"
    if kind == "field" and distinct[0] >= 0 and len(distinct) > 30 and low < high / 100:
        edge = high / 20
        says, test = f"{name} is under {format_number(edge)}, which is nearly 0", value < edge
        if (values < edge).mean() > 0.5:
            says, test = (
                f"{name} is over {format_number(edge)}, though usually near 0",
                value >= edge,
            )
        yield make_measure(says, test, kind, source, is_odd=True)
    if high > low:
        kind, margin = "mishap" if kind == "outcome" else kind, 5 * (high - low)
        yield make_measure(
            f"{name} is far above {usual}", value > high + margin, kind, source, is_odd=True
        )
        yield make_measure(
            f"{name} is far below {usual}", value < low - margin, kind, source, is_odd=True
        )


def measure_markers(sample: Sample) -> Iterator[Measure]:
    """Flags for tags and special tokens that are present, missing, doubled or unclosed."""
    for side, column in (("prompt", "prompt"), ("response", "words")):
        text = pl.col(column)
        usual = _list_common_items(
            sample, text.str.extract_all(_MARKER).list.unique(), _MOST_MARKERS
        )
        for mark, n in usual:
            count, source = text.str.count_matches(mark, literal=True), f"{side} {mark}"
            escaped = pl.escape_regex(mark)
            quote = text.str.extract(f"(?s)(.{{0,40}}{escaped}.{{0,60}})")
            options: dict[str, Any] = {
                "advice": _TEMPLATE,
                "quote": pl.coalesce(quote, text.str.head(100)),
            }
            verb, test = ("lacks", count == 0) if 2 * n > sample.n else ("holds", count > 0)
            yield make_measure(f'the {side} {verb} "{mark}"', test, "marker", source, **options)
            counts = sample.values(count)
            times, as_often = find_most_common(counts[counts > 0])
            if 2 * as_often > n:
                says = f'the {side} holds "{mark}" more often than the usual {times:.0f}×'
                has_turns = (sample.rows["n_turns"] > 1).any()
                is_once = side == "response" and times == 1 and as_often > 0.6 * n and not has_turns
                yield make_measure(says, count > times, "marker", source, is_odd=is_once, **options)
            if mark.strip("</>").lower() not in _HTML:
                is_doubled = text.str.contains(rf"{escaped}\s*{escaped}")
                says = f'the {side} has "{mark}" twice in a row'
                yield make_measure(says, is_doubled, "defect", source, **options)
            if side == "response" and mark.startswith("</"):
                opened = text.str.count_matches(rf"<{pl.escape_regex(mark[2:-1])}[\s=>]")
                says = f'the response closes "{mark}" without opening it'
                yield make_measure(says, count > opened, "shape", source, **options)
                says = f'the response leaves "<{mark[2:]}" open'
                yield make_measure(says, count < opened, "mishap", source, **options)
    ending = pl.col("prompt").str.tail(40).str.extract_all(_MARKER).list.last()
    for mark, _ in _list_common_items(sample, pl.concat_list(ending), 3):
        options = {"advice": _TEMPLATE, "quote": pl.col("prompt").str.tail(100)}
        test = ending.eq_missing(mark)
        yield make_measure(
            f'the prompt ends on "{mark}"', test, "marker", f"prompt {mark}", **options
        )


def measure_repertoire(sample: Sample) -> Iterator[Measure]:
    """Flags for the most common final answers, tools, arguments, errors and message orders."""
    answer = pl.col("answer_key")
    for key, _ in _list_common_items(sample, pl.concat_list(answer), 3):
        # A right answer is left out, since it only reflects the task.
        test = answer.eq_missing(key) & pl.col("matches_reference").ne_missing(True)
        wrongly = "wrongly " * (sample.right is not None)
        yield make_measure(
            f'the final answer is {wrongly}"{shorten(key, 40)}"', test, "shape", "answer"
        )
    for tool, _ in _list_common_items(sample, pl.col("tools"), 12):
        test = pl.col("tools").list.contains(tool).fill_null(False)
        is_usual = sample.values(test)[sample.is_early].mean() > 0.8
        verb, test = ("never calls", ~test) if is_usual else ("calls", test)
        yield make_measure(
            f'the policy {verb} the tool "{shorten(tool, 40)}"', test, "argument", tool
        )
    for name, _ in _list_common_items(sample, pl.col("argument_names"), 16):
        tool, _, argument = name.rpartition(".")
        # Null where the tool is not called.
        is_left_out = pl.when(pl.col("tools").list.contains(tool)).then(
            ~pl.col("argument_names").list.contains(name)
        )
        verb, test = "lack", is_left_out
        if not (sample.values(is_left_out)[sample.is_early] == 1).mean() < 0.2:
            verb, test = "have", ~is_left_out
        says = f'the calls of "{shorten(tool, 40)}" {verb} the argument "{shorten(argument, 40)}"'
        quote = pl.col("arguments").str.head(140)
        yield make_measure(says, test, "argument", name, quote=quote)
    for error, _ in _list_common_items(sample, pl.col("tool_errors_said"), 5):
        test = pl.col("tool_errors_said").list.contains(error).fill_null(False)
        advice = "Run one of these calls yourself. If the tool is at fault, mask such rollouts."
        says = f'a tool returns the error "{shorten(error, 90)}"'
        yield make_measure(says, test, "mishap", "tool error", advice=advice)
    roles = [role for role, _ in _list_common_items(sample, pl.col("roles").str.split(" "), 4)]
    for first, second in ((a, b) for a in roles for b in roles if len(roles) > 1):
        test = pl.col("roles").str.contains(f"{first} {second}", literal=True)
        yield make_measure(
            f'a "{second}" message follows a "{first}" one', test, "shape", "replies"
        )


def _list_common_items(sample: Sample, lists: pl.Expr, most: int) -> list[tuple[str, int]]:
    """The items that occur most often in a column of lists, with their counts."""
    items = sample.rows.select(item=lists).explode("item", empty_as_null=False).drop_nulls()
    counts = items.group_by("item").len().sort("len", "item", descending=[True, False])
    return counts.filter(pl.col("len") >= 4).head(most).rows()
