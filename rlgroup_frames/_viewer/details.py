"""The pages of one rollout, one group and one prompt."""

from functools import partial
from typing import Any

from flask import abort

from rlgroup_frames._queries.browsing import lookups
from rlgroup_frames._queries.browsing.filters import Filter
from rlgroup_frames._report.line_chart import Axis, Chart, Curve, is_drawable
from rlgroup_frames._report.tokens import list_pieces
from rlgroup_frames._viewer import addresses
from rlgroup_frames._viewer.site import Site

_MOST_SIBLINGS, _MOST_GROUPS, _MOST_CURVES = 256, 1000, 6


def show_rollout(site: Site, parameters: dict[str, str], name: str) -> tuple[str, dict[str, Any]]:
    (row,) = lookups.load_rollouts(site.snapshot, _find(site, "rollout", name, parameters)[:1])
    places = [row["_place"]]
    if row["group_id"] is not None:
        group_id = lookups.make_id("group", row)
        places = lookups.find_places(site.snapshot, "group", group_id, row["step"])
    position = places.index(row["_place"])
    start = max(0, position - _MOST_SIBLINGS // 2)
    group = lookups.load_group(site.snapshot, places[start : start + _MOST_SIBLINGS])
    remarks = group.remarks[position - start]
    fields = lookups.list_fields(row)
    return "rollout", {
        "row": row,
        "run": row["run_id"],
        "q": parameters.get("q"),
        "siblings": group.rollouts,
        "remarks": remarks,
        "fields": {name: value for name, value in fields.items() if name not in remarks},
        "pieces": list_pieces(lookups.load_tokens(site.snapshot, row)),
    }


def show_group(site: Site, parameters: dict[str, str], name: str) -> tuple[str, dict[str, Any]]:
    places = _find(site, "group", name, parameters)
    group = lookups.load_group(site.snapshot, places[:_MOST_SIBLINGS])
    return "group", {
        "group": group,
        "run": group.facts["run_id"],
        "size": len(places),
        "q": parameters.get("q"),
        "cited": [parameters["cited"]] if "cited" in parameters else [],
        "link": partial(addresses.rollout, q=parameters.get("q")),
    }


def show_prompt(site: Site, parameters: dict[str, str]) -> tuple[str, dict[str, Any]]:
    wanted = Filter.parse(parameters)
    groups = (
        lookups.list_prompt_groups(site.snapshot, wanted) if wanted.task or wanted.prompt else None
    )
    if groups is None or groups.is_empty():
        abort(404, "No rollout of this store has that prompt.")
    shown = groups.head(_MOST_GROUPS).to_dicts()
    curves = []
    for n, ((run,), own) in enumerate(groups.group_by("run_id", maintain_order=True)):
        rows = [row for row in own.drop_nulls("step").to_dicts() if is_drawable(row["reward"])]
        if rows and n < _MOST_CURVES:
            links = {row["step"]: addresses.group(row) for row in rows if row["group_id"]}
            curves.append(Curve(run, [(r["step"], r["reward"]) for r in rows], f"c{n}", links))
    values = Axis.span([*groups["lowest"], *groups["highest"]])
    note = "The mean of each group"
    if (n_runs := groups["run_id"].n_unique()) > _MOST_CURVES:
        note += f", in {_MOST_CURVES} of {n_runs} runs"
    has_trend = any(len(curve.points) > 1 for curve in curves)
    return "prompt", {
        "row": lookups.load_rollouts(site.snapshot, [shown[0]["_place"]])[0],
        "given": wanted.to_dict(),
        "groups": shown,
        "n_groups": len(groups),
        "n_rollouts": groups["n_rollouts"].sum(),
        "chart": Chart("Reward", note, curves, values=values) if has_trend else None,
    }


def _find(site: Site, kind: str, name: str, parameters: dict[str, str]) -> list[int]:
    step = addresses.read_integer(parameters, "step")
    if not (places := lookups.find_places(site.snapshot, kind, name, step)):
        abort(
            404,
            f"This store has no {kind} with that id. The link may be from another store, or from "
            "before its logs were read with other settings.",
        )
    return places
