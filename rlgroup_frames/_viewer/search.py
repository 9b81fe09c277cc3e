"""The Rollouts page: search, filters, charts of the matches by step, and excerpts."""

import json
import re
from dataclasses import replace
from typing import Any

import polars as pl

from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._queries.browsing import filters, listing
from rlgroup_frames._queries.browsing.filters import Filter
from rlgroup_frames._queries.browsing.lookups import load_rollouts
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._queries.questions import preview_questions
from rlgroup_frames._queries.turns import list_lines
from rlgroup_frames._report.line_chart import Axis, Chart, Curve, is_drawable
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._viewer import addresses
from rlgroup_frames._viewer.site import Site

_PAGE_SIZE, _EXCERPT_CHARS, _MOST_CURVES = 25, 320, 6
# `whole` marks a link from a curve that no filter matches, so whole steps are listed.
_NOT_FILTERS = ("sort", "page", "whole")


def show_rollouts(site: Site, parameters: dict[str, str]) -> tuple[str, dict[str, Any]]:
    snapshot, order = site.snapshot, parameters.get("sort", "earliest")
    if order not in listing.ORDERS:
        raise make_unknown_error("order", order, listing.ORDERS)
    wanted = Filter.parse({n: text for n, text in parameters.items() if n not in _NOT_FILTERS})
    matches, scope = site.search(wanted), listing.count_scope(snapshot, wanted)
    number, n_pages = addresses.read_integer(parameters, "page"), -(-len(matches) // _PAGE_SIZE)
    if number is not None and not 1 <= number <= max(1, n_pages):
        raise RlgroupError(f"There is no page {number:,}. The last is {max(1, n_pages):,}.")
    start = ((number or 1) - 1) * _PAGE_SIZE
    rows = load_rollouts(snapshot, listing.choose_page(matches, order, start, _PAGE_SIZE))
    for row, question in zip(rows, preview_questions([row["prompt"] for row in rows]), strict=True):
        row["question"] = " ".join((question or "").split())
        row["excerpt"], row["found"] = _choose_excerpt(site, wanted, row)
    lead, is_partial = _find_lead(site, wanted), _lists_only_some(site, wanted)
    trend = listing.trace_matches(matches, scope)
    if is_partial:
        trend = trend.with_columns(share=pl.lit(None, pl.Float64))
    field = filters.split_comparison(wanted.field)[0] if wanted.field else None
    return "rollouts_page", {
        "wanted": wanted,
        "given": wanted.to_dict(),
        "run": wanted.run,
        "order": order,
        "orders": listing.ORDERS,
        "choices": filters,
        "lead": lead,
        "is_partial": is_partial,
        "is_whole": "whole" in parameters,
        "field": field,
        "n_with_field": len(site.search(replace(wanted.keep_scope(), has=field))) if field else 0,
        "n_matches": len(matches),
        "n_in_scope": scope["n_rollouts"].sum(),
        "number": number or 1,
        "n_pages": n_pages,
        "rows": rows,
        "charts": _draw_trend(wanted, trend, lead.onset_step if lead else None),
        "sql": filters.write_sql(snapshot, wanted),
    }


def _find_lead(site: Site, wanted: Filter) -> Lead | None:
    for lead in site.result.leads:
        is_meant = (lead.check, lead.measure) == (wanted.lead, wanted.measure)
        is_elsewhere = wanted.source and lead.data_source not in (None, wanted.source)
        if is_meant and wanted.run in (None, lead.run_id) and not is_elsewhere:
            return lead
    return None


def _lists_only_some(site: Site, wanted: Filter) -> bool:
    """Whether a lead's evidence lists only some of its rollouts, as with a sample."""
    if not wanted.lead:
        return False
    n_concerned = sum(
        lead.count
        for lead in site.result.leads
        if lead.check == wanted.lead
        and wanted.measure in (None, mask_secrets(lead.measure or ""))
        and wanted.run in (None, mask_secrets(lead.run_id or ""))
    )
    listed = site.search(Filter(run=wanted.run, lead=wanted.lead, measure=wanted.measure))
    return len(listed) < n_concerned


def _choose_excerpt(site: Site, wanted: Filter, row: Row) -> tuple[str, list[str]]:
    """The text around the match, or else the end of the response, and the words to highlight.

    Secrets are masked before the text is searched or cut.
    """
    lines = list_lines(row)
    own = [line.text for line in lines if line.kind in ("assistant", "call")]
    others = [line.text for line in lines if line.kind not in ("assistant", "call")]
    own = own or [mask_secrets(row["response"] or "")]
    prompt = [row["prompt"] or ""]
    by_role = {"prompt": prompt, "policy": own, "tool": others, "user": others + prompt}
    by_role["fields"] = [mask_secrets(row["extra"] or "")] if wanted.role == "fields" else []
    texts = by_role[wanted.role] if wanted.q and wanted.role else own + others + prompt
    names = (wanted.behavior, wanted.measure)
    quotes = [mark["quote"] for mark in row["behaviors"] if mark["name"] in names]
    spellings = filters.list_spellings(wanted.q, wanted.role) if wanted.q else []
    patterns = [f"(?i){re.escape(words)}" for words in spellings]
    patterns += [site.snapshot.phrases[name] for name in names if name in site.snapshot.phrases]
    # A quote from a call's arguments appears there JSON-escaped.
    quotes += [json.dumps(quote, ensure_ascii=False)[1:-1] for quote in quotes if quote]
    patterns += [re.escape(quote) for quote in [*quotes, wanted.tool] if quote]
    for pattern in patterns:
        for text in texts:
            if match := re.search(pattern, text):
                return _cut(text, match.start() - _EXCERPT_CHARS // 3), [match[0]]
    return _cut(own[-1], len(own[-1])), []


def _cut(text: str, start: int) -> str:
    start = max(0, min(start, len(text) - _EXCERPT_CHARS))
    end = start + _EXCERPT_CHARS
    part = re.sub(r"^\S{1,20} ", "", text[start:end]) if start else text[:end]
    return "… " * (start > 0) + part + "…" * (end < len(text))


def _draw_trend(wanted: Filter, trend: pl.DataFrame, onset: int | None) -> list[Chart]:
    if trend["first"].n_unique() < 2:
        return []
    parts = [rows for rows in trend.partition_by("run_id", "split") if rows["n_matches"].sum()]
    parts.sort(key=lambda rows: rows["n_matches"].sum(), reverse=True)
    cut = f", in {_MOST_CURVES} of {len(parts)} runs and splits" * (len(parts) > _MOST_CURVES)
    line_keys = [name for name in ("run_id", "split") if trend[name].n_unique() > 1]

    def trace(column: str) -> list[Curve]:
        curves = []
        for n, part in enumerate(parts[:_MOST_CURVES]):
            rows = [row for row in part.to_dicts() if is_drawable(row[column])]
            whose = part.row(0, named=True)
            if (column, whose["split"]) == ("advantage", "validation"):
                continue  # validation is not trained on
            own = wanted.to_dict() | {"run": whose["run_id"], "split": whose["split"]}
            links = {
                row["first"]: addresses.rollouts(
                    **own | {"first": row["first"], "last": row["last"]}
                )
                for row in rows
            }
            name = ", ".join(whose[name] or "no split" for name in line_keys)
            curves.append(
                Curve(name, [(row["first"], row[column]) for row in rows], f"c{n}", links)
            )
        return curves

    charts = [Chart("Reward", f"Mean of these rollouts{cut}", trace("reward"))]
    if wanted != wanted.keep_scope():
        shares = Axis.span([0, *trend["share"]], "share")
        charts = [
            Chart("Share", f"Of all rollouts in the step{cut}", trace("share"), values=shares),
            Chart("Advantage", "Mean. Above 0, training favors these rollouts", trace("advantage")),
            *charts,
        ]
    for chart in charts:
        chart.steps = Axis.span(trend["first"], "steps")
        chart.changes = [] if onset is None else [(onset, "")]
        chart.curves = [curve for curve in chart.curves if curve.points]
    return [chart for chart in charts if chart.curves]
