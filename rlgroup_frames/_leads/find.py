"""Finds, merges and ranks the leads of one run."""

import re
from collections import defaultdict

import polars as pl

from rlgroup_frames._checks import CHECKS
from rlgroup_frames._checks.base import Skipped
from rlgroup_frames._checks.findings import name_evidence_view, select_example_columns
from rlgroup_frames._checks.folding import HAVE_MANY_CAUSES, is_minor
from rlgroup_frames._checks.results import Checked, Example, Finding
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._leads import wording
from rlgroup_frames._leads.criteria import check_criteria
from rlgroup_frames._leads.evidence import (
    COLUMNS,
    choose_quote,
    count_affected,
    count_concerned,
    count_everywhere,
    pick_rollouts,
)
from rlgroup_frames._leads.folding import merge_and_rank
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.search import Search, flag_evidence, search_run
from rlgroup_frames._leads.story import (
    DEFECT,
    HARNESS,
    SYMPTOM,
    Story,
    measure_overlap,
    spread_values,
)
from rlgroup_frames._leads.whole_run import check_step_sizes
from rlgroup_frames._measures.search.questions import Answers
from rlgroup_frames._measures.search.sample import FEWEST_ROLLOUTS
from rlgroup_frames._measures.search.timing import FEWEST_STEPS
from rlgroup_frames._transforms.frames import TOLERANCE
from rlgroup_frames._words import pluralize, shorten

# These checks say that something went wrong, but not why.
_SYMPTOMS = ("sudden-change", "validation-gap", "flat-groups", "turn-limit")
# These checks list only some of the affected rollouts, so their place and timing mean nothing.
_LIST_SOME = ("length-drift", "rewarded-length", "split-leakage")
_MOST_MENTIONED = 3
# An info finding about a smaller share than this ranks below the general leads.
_RARE = 0.02


def find_leads(
    catalog: Catalog, run_id: str | None, checked: Checked, search: Search, n_rollouts: int
) -> list[Lead]:
    """Return a run's leads, by rank. `checked` has that run's findings, most severe first.

    This also changes `checked`: it fills in the findings of the general checks, and sets
    `explained_by` on the findings that are merged into a lead.
    """
    findings = {finding.name: finding for finding in checked.findings}
    general = {name for name in findings if name in CHECKS and CHECKS[name].is_general}
    flagged = [finding for finding in checked.findings if finding.status == "flagged"]
    stories, answers, rows = list[Story](), dict[str, Answers](), search.rows
    if (n_sampled := len(rows)) >= FEWEST_ROLLOUTS:
        flags = (
            flag_evidence(rows, f.name, checked.evidence[f.name])
            for f in flagged
            if f.name not in _LIST_SOME
        )
        stories, answers = search_run(search, run_id, [flag for flag in flags if flag])
        stories += check_step_sizes(catalog, run_id)
        if rows["components"].count():
            stories += check_criteria(catalog, run_id)
    stories = [story for story in stories if story.lead.check in general]
    for story in stories:
        story.lead.severity = catalog.settings.severity.get(story.lead.check, story.lead.severity)
    ranked = merge_and_rank(_make_check_stories(flagged, run_id, answers, n_sampled), stories)
    evidence = defaultdict[str, list[tuple[Lead, pl.DataFrame]]](list)
    for rank, story in enumerate(ranked, 1):
        story.lead.rank = rank
        if story.is_general:
            shown = _finish_general(catalog, story, n_rollouts / n_sampled)
            evidence[story.lead.check].append((story.lead, shown))
        elif (finding := findings[story.lead.check]).unit != "rollouts":
            story.lead.count = count_affected(catalog, run_id, checked.evidence[finding.name])
        _finish(story, findings)
    for name in general:
        _fill_in(
            checked, findings[name], evidence[name], n_rollouts, _find_lack(name, rows, n_rollouts)
        )
    return [story.lead for story in ranked]


def _make_check_stories(
    flagged: list[Finding], run_id: str | None, answers: dict[str, Answers], n_sampled: int
) -> list[Story]:
    """Make a story of each finding that is no symptom, and merge its symptoms into it."""
    stories = {}
    for finding in flagged:
        found, name = answers.get(finding.name), finding.name
        details = [example.detail for example in finding.examples if example.detail]
        lead = Lead(
            run_id=run_id,
            severity=finding.severity,
            check=name,
            sentence=finding.message,
            quote=shorten(details[0], 200) if details and details[0] not in finding.message else "",
            advice=finding.action or "",
            onset_step=finding.onset_step,
            count=finding.count,
            examples=finding.examples,
        )
        depth = DEFECT if name in HAVE_MANY_CAUSES else HARNESS
        depth = SYMPTOM if name in _SYMPTOMS else depth
        points = {HARNESS: 7.0, DEFECT: 5.0, SYMPTOM: 4.5}[depth]
        if is_minor(name, finding.count, finding.total):
            points = 1.0
        elif finding.severity == "info":
            points = 1.0 if finding.count < _RARE * (finding.total or 0) else 2.0
        values = spread_values(found, n_sampled) if found else None
        stories[name] = Story(lead, points, depth, found, [], values, is_general=False)
    for finding in flagged:
        if finding.explained_by:
            stories[finding.explained_by].merged.append(stories[finding.name])
    return [stories[finding.name] for finding in flagged if not finding.explained_by]


def _finish_general(catalog: Catalog, story: Story, thinning: float) -> pl.DataFrame:
    """Give a general lead its count, quote and examples, and return its evidence.

    `thinning` is the number of the run's rollouts for each sampled one.
    """
    lead, found = story.lead, story.answers
    rows = story.evidence
    if found:
        rows = pick_rollouts(found)
        lead.quote = choose_quote(found, rows)
        lead.count = round(count_concerned(found) * thinning)
        detail = pl.coalesce(
            "quote", "…" + pl.col("words").str.tail(80), pl.lit(found.measure.says)
        )
        detail = detail.str.replace_all(r"\s+", " ")
        rows = rows.select(*COLUMNS, detail=detail)
        sentences = [wording.add_answer(found, reason.question) for reason in story.reasons[1:]]
        sentences.append(wording.describe_companion(found))
        is_counted = thinning > 1 and lead.severity != "info"
        if is_counted and (everywhere := count_everywhere(catalog, found)):
            assert everywhere.rows is not None
            ours = everywhere.rows.lazy().filter(pl.col("run_id").eq_missing(lead.run_id))
            ours = ours.filter(data_source=lead.data_source) if lead.data_source else ours
            rest = ours.collect().join(rows, COLUMNS, "anti", nulls_equal=True)
            rows = pl.concat([rows, rest.with_columns(detail=pl.lit(found.measure.says))])
            lead.count = len(rows)
            sentences.append(f"The whole run has {pluralize(lead.count, 'such rollout')}.")
        elif found.is_flag:
            among = "sampled rollouts" if thinning > 1 else "rollouts"
            sentences.append(
                f"In all, {found.hits:,} of {found.inquiry.sample.n:,} {among} show it."
            )
        elif thinning > 1:
            sentences.append(f"This is from a sample of {found.inquiry.sample.n:,} rollouts.")
        lead.context = " ".join(filter(None, sentences))
    assert rows is not None
    lead.examples = [Example(*row) for row in select_example_columns(rows.head(3)).iter_rows()]
    name = pl.lit(lead.measure, pl.String)
    return rows.with_columns(name=name, measure=name)


def _finish(story: Story, findings: dict[str, Finding]) -> None:
    """Complete a lead's context: where its evidence is, and what was merged into it."""
    lead, found = story.lead, story.answers
    sentences = [lead.context if story.is_general else f"{findings[lead.check].tell_extent()}."]
    if found and not story.is_general:
        sentences += _locate(story, found)
        findings[lead.check].action = lead.advice
    said = lead.sentence + " ".join(sentences)
    others: list[str] = []
    for other in _interleave_kinds(story.merged):
        if not other.is_general:
            lead.explains = [*lead.explains, other.lead.check]
            findings[other.lead.check].explained_by = lead.check
        elif other.answers is None:
            sentences.append(other.lead.sentence)
        elif len(others) < _MOST_MENTIONED and _adds_something(other.answers, found, said):
            clause = wording.describe_briefly(other.answers, measure_overlap(story, other))
            others += [clause] if clause else []
            said += clause
    if others:
        sentences.append(f"Seen together with: {'; '.join(others)}.")
    lead.context = " ".join(filter(None, sentences))


def _interleave_kinds(stories: list[Story]) -> list[Story]:
    """Put the best story of each kind first, so that three phrases do not crowd out a tool call."""
    kinds = [story.answers.measure.kind if story.answers else None for story in stories]
    places = [kinds[:n].count(kind) for n, kind in enumerate(kinds)]
    return [story for _, story in sorted(zip(places, stories, strict=True), key=lambda p: p[0])]


def _adds_something(other: Answers, head: Answers | None, said: str) -> bool:
    """Whether a merged measure is worth mentioning, given what the lead has `said` so far."""
    measure, change = other.measure, other.change
    if measure.kind == "outcome" and not change:
        return False
    if change and abs(change.after - change.before) < TOLERANCE:
        return False  # rounding noise, as in the mean of centered advantages
    shares_source = head is not None and head.measure.sources[:1] == measure.sources[:1]
    return not (shares_source or measure.says in said or _is_quoted(measure.name, said))


def _is_quoted(phrase: str, said: str) -> bool:
    """Whether a phrase contains one that is already quoted, or is part of one."""
    return any(phrase in quoted or quoted in phrase for quoted in re.findall('"(.{3,}?)"', said))


def _locate(story: Story, found: Answers) -> list[str]:
    """Say when and where a check's evidence occurs, and adapt the advice to that."""
    lead, change, gap, sentences = story.lead, found.change, found.split_gap, []
    mentions_change = bool(change and change.is_rise and change.shape not in ("ramp", "jump"))
    if mentions_change:
        sentences.append(wording.add_answer(found, "change"))
    if found.place and found.place.where.source != "mix" and not mentions_change:
        sentences.append(wording.add_answer(found, "place"))
    if gap and gap.size > 0:
        sentences.append(wording.add_answer(found, "split"))
        lead.split = "validation" if gap.validation > 4 * gap.training else None
    mates = found.companion.measures if found.companion else []
    is_news = not any(_is_quoted(mate.name, lead.sentence) for mate in mates)
    if lead.severity != "info" and is_news and not mentions_change:
        sentences.append(wording.describe_companion(found))
    by_place = wording.advise_by_place(found)
    if by_place and lead.severity == "warning" and (not change or change.is_rise):
        lead.advice = by_place if story.depth >= DEFECT else f"{lead.advice} {by_place}"
    return sentences


def _find_lack(check: str, rows: pl.DataFrame, n_rollouts: int) -> Skipped | None:
    """Why a general check that found nothing is skipped and not passed. `rows` are the sample."""
    if len(rows) < FEWEST_ROLLOUTS:
        return Skipped("too few rollouts", f"The general questions need {FEWEST_ROLLOUTS}.")
    if check == "validation-differs" and rows["is_validation"].n_unique() < 2:
        return Skipped("only one split", "Log both training and validation, with `split`.")
    if check == "shifted-measure" and rows["step"].n_unique() < FEWEST_STEPS:
        return Skipped("too few steps", f"The check needs {FEWEST_STEPS}.")
    if len(rows) < n_rollouts:
        remedy = f"Nothing was found in a sample of {len(rows):,}."
        return Skipped("more rollouts than are searched", remedy)
    return None


def _fill_in(
    checked: Checked,
    finding: Finding,
    found: list[tuple[Lead, pl.DataFrame]],
    n_rollouts: int,
    lack: Skipped | None,
) -> None:
    """Fill in a general check's finding from its first lead, with the evidence of all its leads."""
    finding.total = n_rollouts
    if found:
        lead, rows = found[0][0], pl.concat([rows for _, rows in found], how="diagonal_relaxed")
        finding.status, finding.severity = "flagged", lead.severity
        finding.message, finding.action = f"{lead.sentence} {lead.context}".strip(), lead.advice
        finding.count, finding.new, finding.examples = lead.count, len(rows), lead.examples
        finding.first_step = finding.onset_step = lead.onset_step
        finding.query = f"from {name_evidence_view(finding.name)}"
        checked.evidence[finding.name] = rows
    elif lack:
        finding.status, finding.total = "skipped", 0
        finding.message, finding.lack = str(lack), lack.lack
        checked.evidence.pop(finding.name, None)
