"""HTML: the report, and what notebooks display. Every value is masked and escaped."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import TYPE_CHECKING, Any, TypeVar

import polars as pl
from markupsafe import Markup
from msgspec.structs import replace

from rlgroup_frames._checks import CHECKS
from rlgroup_frames._checks.findings import evidence_view
from rlgroup_frames._checks.results import Example
from rlgroup_frames._queries import Catalog, curves, groups
from rlgroup_frames._queries.questions import asked, telling_parts
from rlgroup_frames._queries.turns import lines_of
from rlgroup_frames._report import examples, gallery, lead_lines, sentences, taught, timeline
from rlgroup_frames._report.marking import mark_text
from rlgroup_frames._report.result import Result
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._words import clipped, shown, spelled_out

if TYPE_CHECKING:
    from jinja2 import Environment

T = TypeVar("T")
# With the templates' limits on all else, these keep a report under 5 MB.
_EXAMPLE_BYTES, _TIMELINE_BYTES, _MOST_TOOLS = 2_000_000, 1_800_000, 40
# On a phone, a dot is this wide as a percentage of its plot.
_DOT_PERCENT = 2.5


def report(data: Catalog, result: Result) -> str:
    macros: Any = environment().get_template("plots.html").module
    parts: Any = environment().get_template("parts.html").module
    scopes = curves.scopes(data)
    # A run or a source goes by its number wherever the script compares them.
    runs = {run.run_id: n for n, run in enumerate(result.runs)}
    result = _cite_leads(result)
    found = examples.samples(data, result, scopes)
    bodies = ((s, parts.group(s.group, 8, 8, 1000, s.cited_rollouts)) for s in found)
    samples = sorted(
        _fitting(bodies, _EXAMPLE_BYTES),
        key=lambda kept: (runs[kept[0].group.facts["run_id"]], kept[0].group.facts["step"] or 0),
    )
    facts = [sample.group.facts for sample, _ in samples]
    questions = [asked(next(iter(sample.group.prompts()), "")) for sample, _ in samples]
    lines = timeline.timelines(data, result, scopes)
    drawn = _fitting(((t, macros.timeline(t, _stops(t, facts))) for t in lines), _TIMELINE_BYTES)
    names = {source for _, source in scopes} | {row["data_source"] for row in facts}
    script = files(__package__).joinpath("templates/report.js").read_text("utf-8")
    return render(
        "report",
        result=result,
        runs=runs,
        sources={name: n for n, name in enumerate(sorted(filter(None, names)))},
        splits=sorted(set(map(_split_of, facts))),
        split_of=_split_of,
        timelines=drawn,
        samples=samples,
        questions=telling_parts(questions, [row["data_source"] for row in facts], 70),
        links=_links(result, [sample for sample, _ in samples]),
        charts=list(gallery.plots(data)),
        tools=_tools(data, len(runs) > 1),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def example_groups(data: Catalog, result: Result) -> dict[Example, groups.LoadedGroup]:
    """The group behind each example."""
    result = _cite_leads(result)
    rows = _list_examples(result)
    found = examples.samples(data, result, [])
    return {rows[citation]: sample.group for sample in found for citation in sample.citations}


def _cite_leads(result: Result) -> Result:
    """The same, where a check's examples are those of its leads in all runs, first ones first."""
    cited = defaultdict[str, list[Example]](list)
    rows = [(n, lead.check, row) for lead in result.leads for n, row in enumerate(lead.examples)]
    for _, check, row in sorted(rows, key=lambda item: item[0]):
        cited[check].append(row)
    checks = [replace(c, examples=cited.get(c.name, c.examples)) for c in result.checks]
    return replace(result, checks=checks)


def _list_examples(result: Result) -> dict[examples.Citation, Example]:
    return {(c.name, n): row for c in result.checks for n, row in enumerate(c.examples)}


def _split_of(facts: groups.Row) -> str:
    return "validation" if facts["split"] == "validation" else "training"


def _fitting(rendered: Iterable[tuple[T, Markup]], room: int) -> list[tuple[T, Markup]]:
    """The first ones, as far as so many bytes hold them."""
    kept = []
    for item, text in rendered:
        room -= len(text.encode())
        if room < 0:
            break
        kept.append((item, text))
    return kept


def _links(result: Result, samples: list[examples.Sample]) -> dict[Example, int]:
    """The number of each example's group. One about a whole step gets a group of that step."""
    in_step = {(s.group.facts["run_id"], s.group.facts["step"]): n for n, s in enumerate(samples)}
    links = {
        row: in_step[row.run_id, row.step]
        for check in result.checks
        for row in check.examples
        if check.unit == "steps" and (row.run_id, row.step) in in_step
    }
    rows = _list_examples(result)
    return links | {rows[cited]: n for n, s in enumerate(samples) for cited in s.citations}


def _stops(line: timeline.Timeline, facts: list[groups.Row]) -> dict[int, int]:
    """For steps of a timeline that have examples, the number of one. Their dots do not touch."""
    found = {
        row["step"]: n
        for n, row in enumerate(facts)
        if row["run_id"] == line.run_id
        and line.data_source in (None, row["data_source"])
        and row["step"] is not None
    }
    changed, kept = {change.step for change in line.changes}, list[int]()
    for step in sorted(found, key=lambda step: step not in changed):
        place = line.steps.place(step)
        if all(abs(place - line.steps.place(other)) >= _DOT_PERCENT for other in kept):
            kept.append(step)
    return {step: found[step] for step in sorted(kept)}


def _tools(data: Catalog, name_runs: bool) -> pl.DataFrame:
    rows = data.frame("tools").top_k(_MOST_TOOLS, by=["n_calls", "run_id", "tool"])
    rows = rows.sort("run_id", "n_calls", "tool", descending=[False, True, False])
    table = taught.tool_table(rows)
    return table.insert_column(0, rows["run_id"].alias("run")) if name_runs else table


def render(template: str, **values: Any) -> str:
    return environment().get_template(f"{template}.html").render(values)


def _coded(text: str) -> Markup:
    """Our own sentences, with `code` set as such."""
    parts = enumerate(mask_secrets(text).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in parts)


def _mask_value(value: object) -> object:
    """Markup is made of values that have been masked already."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return mask_secrets(str(value)) if is_text else value


@cache
def environment() -> "Environment":
    """The shared macros, with their filters. Other pages make an `overlay` of it."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("rlgroup_frames._report"),
        autoescape=True,
        finalize=_mask_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "shown": shown,
        "coded": _coded,
        "marked": mark_text,
        "clip": lambda text, most: spelled_out(clipped(text or "", most)),
    }
    environment.globals |= {"sentences": sentences, "lead_lines": lead_lines, "CHECKS": CHECKS}
    environment.globals |= {"evidence_view": evidence_view, "lines_of": lines_of}
    return environment
