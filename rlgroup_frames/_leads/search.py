"""Asks the general questions of one run, as a whole and within each data source."""

from dataclasses import dataclass

import polars as pl

from rlgroup_frames._checks.queries import ROLLOUT_KEY
from rlgroup_frames._leads import wording
from rlgroup_frames._leads.lead import Lead, Reason
from rlgroup_frames._leads.reasons import count_points, name_check, weigh
from rlgroup_frames._leads.reports import Reports
from rlgroup_frames._leads.story import (
    DEFECT,
    HARNESS,
    INCENTIVE,
    SET_UP,
    SYMPTOM,
    Story,
    spread_values,
)
from rlgroup_frames._leads.whole_run import check_components, check_partial_credit
from rlgroup_frames._measures.base import Measure
from rlgroup_frames._measures.search.fields import with_fields
from rlgroup_frames._measures.search.matrix import FAULTS
from rlgroup_frames._measures.search.questions import Answers, Inquiry
from rlgroup_frames._measures.search.sample import FEWEST_ROLLOUTS, Sample, find_large_sources
from rlgroup_frames._measures.threads import map_in_threads
from rlgroup_frames._transforms.frames import GROUP_KEY, PLACE
from rlgroup_frames._words import shorten

# A story with fewer points than this is dropped, unless it warns.
_LEAST_POINTS = 1.5
_OF_THE_MIX = ("`data_source` is", '`reference` is "')


@dataclass(frozen=True)
class Search:
    """A run's sample, and an inquiry for each large data source. The whole run's is under None."""

    rows: pl.DataFrame
    inquiries: dict[str | None, Inquiry]


def prepare_search(rows: pl.DataFrame) -> Search:
    """Take the measures of a run's sample. It reads no table, so it can run in another thread."""
    if len(rows) < FEWEST_ROLLOUTS:
        return Search(rows, {})
    rows = with_fields(rows).with_row_index()
    return Search(rows, _inquire(rows))


def flag_evidence(rows: pl.DataFrame, name: str, evidence: pl.DataFrame) -> Measure | None:
    """Turn a check's evidence into a flag on the sample, to ask the general questions of it too."""
    key = next(
        (k for k in ([*ROLLOUT_KEY, *PLACE], GROUP_KEY) if set(k) <= {*evidence.columns}), []
    )
    if not key or evidence.select(key).schema != rows.select(key).schema:
        return None
    listed = evidence.select(key).unique().with_columns(has=True)
    has = rows.select(key).join(listed, key, "left", nulls_equal=True, maintain_order="left")["has"]
    value = pl.lit(has.fill_null(False)).gather(pl.col("index"))
    return Measure(name, value, "defect", "this occurs", sources=(name,))


def search_run(
    search: Search, run_id: str | None, given: list[Measure]
) -> tuple[list[Story], dict[str, Answers]]:
    """Return the general stories, and the answers about each of the `given` flags by its name."""
    stories, about_given = [], {}
    rows, inquiries = search.rows, search.inquiries
    for source, inquiry in inquiries.items():
        answers = inquiry.answer(given if source is None else [])
        # A change in the mix of data sources or references moves every pooled measure with it.
        mixes = [a.change for a in answers if a.measure.says.startswith(_OF_THE_MIX)]
        reports = Reports(inquiry)
        for found in answers:
            if found.measure in given:
                about_given[found.measure.name] = found
                continue
            is_of_the_mix = any(found.change.coincides(mix) for mix in mixes if found.change)
            if is_of_the_mix and "mix" not in found.measure.sources:
                continue
            if source is not None or not _is_in_one_source(found, [*inquiries]):
                made = _make_story(found, run_id, source, len(rows))
                stories += made if made and not reports.is_report(found) else []
        if source is not None or inquiry.with_rules:
            whole = [*check_components(inquiry, run_id), *check_partial_credit(inquiry, run_id)]
            for story in whole:
                story.lead.data_source = source
                stories.append(story)
    return stories, about_given


def _is_in_one_source(found: Answers, sources: list[str | None]) -> bool:
    """Whether a flag occurs in only one data source, whose own inquiry will report it better."""
    if not found.is_flag or len(sources) == 1:
        return False
    named = found.inquiry.sample.rows["data_source"]
    source = named.filter(found.values == 1).mode().sort()[0]
    inside = found.values[named.eq_missing(source).to_numpy()] == 1
    is_searched = source is not None and source in sources
    # A flag that a whole data source has is normal for that source, unless it is a fault.
    is_news = found.measure.kind in FAULTS or "mix" in found.measure.sources
    return is_searched and inside.sum() > 0.95 * found.hits and (inside.mean() < 0.9 or not is_news)


def _inquire(rows: pl.DataFrame) -> dict[str | None, Inquiry]:
    large = find_large_sources(rows)
    # Each data source may have its own grader, so fit rules per source where possible.
    is_covered = rows["data_source"].is_in(large).sum() > 0.8 * len(rows)
    whole = Inquiry(Sample(rows), with_rules=not is_covered)
    samples = [Sample(rows.filter(data_source=source)) for source in large]
    own = map_in_threads(lambda sample: Inquiry(sample, with_rules=True, whole=whole), samples)
    return {None: whole, **dict(zip(large, own, strict=True))}


def _make_story(
    found: Answers, run_id: str | None, source: str | None, n_rollouts: int
) -> list[Story]:
    """Make a story of the answers about a measure. The list is empty if they are not worth one."""
    reasons = weigh(found)
    # Prefer the whole run's story, unless the data source's is clearly stronger.
    points = count_points(found, reasons) - 0.5 * (source is not None)
    if not reasons or (points < _LEAST_POINTS and not reasons[0].warns):
        return []
    first, change = reasons[0], found.change
    sentence = wording.open_lead(found, first.question)
    if source is not None:
        sentence = f"In {shorten(source, 40)}: {sentence[0].lower()}{sentence[1:]}"
    lead = Lead(
        run_id=run_id,
        severity="warning" if first.warns else "info",
        check=name_check(found, first),
        measure=found.measure.name,
        sentence=sentence,
        advice=wording.advise(found, first.question),
        onset_step=change.steps[0] if change else None,
        data_source=source,
    )
    if first.question == "split" or (change and change.in_validation):
        lead.split = "validation"
    values = spread_values(found, n_rollouts)
    return [Story(lead, points, _judge_depth(found, first), found, reasons, values)]


def _judge_depth(found: Answers, first: Reason) -> int:
    """Place a story in the chain from root cause to symptom."""
    kind = found.measure.kind
    if kind == "outcome" or (found.is_graded and kind != "rule" and not found.measure.is_odd):
        return SYMPTOM
    if found.is_upstream:
        return SET_UP
    if "length" in found.measure.sources and found.is_flag and kind != "rule":
        return SYMPTOM
    if kind in ("rule", "field", "reply"):
        return HARNESS
    if first.question == "reward" and (not found.effect or found.effect.gain > 0):
        return INCENTIVE
    return INCENTIVE if kind == "marker" else DEFECT
