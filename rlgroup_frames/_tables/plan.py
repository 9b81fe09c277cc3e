"""Decide once per run, from a bounded sample, how all its partitions are interpreted."""

import math
import re
from functools import partial

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._engine.partitions import Step, StoredRun
from rlgroup_frames._engine.registry import RunToPlan, planner
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._settings import Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Manifest
from rlgroup_frames._tables import keys
from rlgroup_frames._tables.components import apply_weights, decode_components
from rlgroup_frames._tables.episodes import were_created_in_groups
from rlgroup_frames._tables.grading import infer_gradings
from rlgroup_frames._tables.grouping import assign_groups, infer_block_size
from rlgroup_frames._tables.length_cap import find_length_cap
from rlgroup_frames._tables.replay.agreement import mark_clipped
from rlgroup_frames._tables.replay.search import find_best_fit
from rlgroup_frames._tables.routing import route_rows
from rlgroup_frames._tables.sampling import Sampler, make_samplers
from rlgroup_frames._tables.scales import find_unfit_sources
from rlgroup_frames._tables.stored_runs import list_runs
from rlgroup_frames._tables.text.degenerate import is_without_latin
from rlgroup_frames._tables.unmapped import suggest_fields
from rlgroup_frames._transforms.presets import ESTIMATORS
from rlgroup_frames.schema._plan import Decisions, Fit, Found, Plan, WeightsAre
from rlgroup_frames.schema._quirks import Quirk
from rlgroup_frames.schema._reward_names import OUTCOME, is_reward_like

# Weights that explain this share of the groups end the search.
_GOOD_ENOUGH = 0.99
_SAMPLE_ROWS, _FIT_ROWS = 50_000, 5_000
# How answers are graded is learned from about this many steps, and this much of each source.
_TEXT_STEPS, _TEXT_ROWS, _TEXT_CHARS = 4, 2000, 1_500_000
# The size limits of the sample that is searched for leads.
SAMPLE_CHARS, SAMPLE_ROLLOUTS = 16_000_000, 32_000
# The sample keeps at least this many rollouts however long they are, since it shortens each text.
_FEWEST_SAMPLED = 2000
# A run counts as not in Latin script if more than this share of its prompts are not.
_MANY_PROMPTS = 0.1
_NOT_THE_OUTCOME = re.compile("format|tool|pars|valid|compil|syntax|tag|num_|count|len", re.I)


@planner
def plan_runs(store: Store, manifest: Manifest, settings: Settings) -> list[RunToPlan]:
    if runs := list_runs(manifest):
        _check_components(runs, settings)
    runs = [route_rows(store, run, settings) for run in runs]
    sampler = make_samplers(store, runs, settings)
    return [(run, partial(decide, sampler[run.name], run, settings)) for run in runs]


def _check_components(runs: list[StoredRun], settings: Settings) -> None:
    """The components that the settings name must exist, and weights must suit every run."""
    known = sorted({name for run in runs for name in run.components})
    for name in [*settings.reward_weights, *({settings.metric or "reward"} - {"reward"})]:
        if not known:
            raise RlgroupError(f"The logs hold no reward components, so {name!r} cannot be used.")
        if name not in known:
            raise make_unknown_error("reward component", name, known)
    for run in runs:
        if lacking := sorted(settings.reward_weights.keys() - run.components):
            raise RlgroupError(
                f"The run {run.name} has no reward component {lacking[0]!r}, so the weights do not "
                "fit it. Audit that run separately."
            )


def decide(sampler: Sampler, run: StoredRun, settings: Settings) -> Decisions:
    group_by, weights, found = settings.group_by, settings.reward_weights, None
    weights_are: WeightsAre | None = "declared" if weights else None
    lacks_total = Quirk.NO_TOTAL_REWARD in run.quirks and not any(
        "reward" in log.layout.fields for log in run.logs
    )
    if run.informative or Quirk.LOGS_ADVANTAGES in run.quirks:
        sample = sampler.read_tables(run, _choose_steps(run, _SAMPLE_ROWS))
        rows = sample.frame("episodes")
        if Quirk.GROUPS_BY_POSITION in run.quirks and group_by == "auto":
            group_by = f"position:{size}" if (size := infer_block_size(rows)) else group_by
        rows = mark_clipped(_thin_out(assign_groups(rows, sample.parts, group_by), _SAMPLE_ROWS))
        if lacks_total and not weights and run.components:
            weights, weights_are, found = _infer_weights(rows, run)
        else:
            found = _fit_estimator(_thin_out(rows, _FIT_ROWS), run, weights, [1.0])
    sampled, suggested = settings.sampled, {}
    is_home_made = Quirk.HOME_MADE in run.quirks
    if is_home_made or Quirk.HAS_USER_FIELDS in run.quirks:
        sample = sampler.read_tables(run, _choose_steps(run, keys.MOST_ROWS))
        rows = assign_groups(sample.frame("episodes"), sample.parts, group_by)
        rows = rows.head(10 * keys.MOST_ROWS)
        extras = keys.read_extras(rows, sample.parts)
        if is_home_made:
            fields = keys.collect_id_fields(extras)
            if group_by == "auto" and (better := keys.find_better_key(rows, fields)):
                return decide(sampler, run, replace(settings, group_by=better))
            if sampled is None:
                sampled = keys.is_sampled(rows, fields, found.share if found else 0)
        suggested = {
            c: f for c, f in suggest_fields(rows, extras).items() if c not in settings.columns
        }
    sampled = Quirk.SAMPLED in run.quirks if sampled is None else sampled
    if sampled:
        found = None
    names = sorted({*weights, *_list_declared_rewards(run)} if lacks_total else run.components)
    outcomes = [n for n in names if OUTCOME.search(n) and not _NOT_THE_OUTCOME.search(n)]
    outcome = min(outcomes, key=len, default=None) if settings.metric is None else settings.metric
    replayed = found.fit.estimator if found else None
    plan = Plan(
        group_by=group_by,
        components=sorted({*names, *(run.components & {outcome})}),
        weights=weights,
        skips_missing_components=Quirk.NO_TOTAL_REWARD in run.quirks,
        outcome=outcome if outcome in run.components and outcome != "reward" else None,
        success_threshold=settings.success_threshold,
        estimator=settings.estimator or replayed or run.estimator or "verl/grpo",
        fit=found.fit if found else None,
        has_few_tokens=run.has_few_tokens(),
    )
    plan = _add_text_decisions(sampler, run, plan, settings)
    return Decisions(plan, weights_are, found, sampled, suggested)


def _add_text_decisions(sampler: Sampler, run: StoredRun, plan: Plan, settings: Settings) -> Plan:
    sample = sampler.read_tables(run, _choose_text_steps(run), plan)
    every = sample.frame("grouped")
    if settings.metric is None and _has_false_outcome(every, run, plan):
        return _add_text_decisions(sampler, run, replace(plan, outcome=None), settings)
    rows = every.clear() if settings.no_text else every.drop_nulls("response_chars")
    if run.chars > SAMPLE_CHARS:
        # Take a few steps of each data source, since reading one rollout reads its whole part.
        step = pl.col("step_number").rank("dense") - 1
        stride = ((step.max() + 1) // _TEXT_STEPS).clip(1)
        affordable = (pl.col("response_chars").sum() // (4 * _TEXT_CHARS)).clip(1)
        rows = rows.filter((step % pl.min_horizontal(stride, affordable) == 0).over("data_source"))
    # Some whole groups of every data source.
    number = pl.col("group_number").rank("dense").over("data_source")
    size = pl.max_horizontal(pl.len() / _TEXT_ROWS, pl.col("response_chars").sum() / _TEXT_CHARS, 1)
    rows = rows.filter((number - 1) % size.ceil().over("data_source") == 0)
    read = sampler.add_text(rows, sample)
    without_latin = read.select(is_without_latin(pl.col("prompt")).mean()).item() or 0
    return replace(
        plan,
        unfit_sources=find_unfit_sources(every, plan.success_threshold),
        gradings=infer_gradings(
            read, sampler.extract_answers(read), settings.answer_form, plan.success_threshold
        ),
        length_cap=find_length_cap(every, read, settings.length_cap),
        asks_without_latin=without_latin > _MANY_PROMPTS,
        created_in_groups=were_created_in_groups(sample.frame("turns")),
        has_calls=read.select(_has_calls().any()).item(),
        sample_rate=_choose_sample_rate(run),
    )


def _choose_sample_rate(run: StoredRun) -> float:
    """The share of groups to sample. It is a power of 1/2, so a new step rarely changes it."""
    rows = run.rows.total()
    too_long = min(run.chars / SAMPLE_CHARS, rows / (2 * _FEWEST_SAMPLED))
    return 0.5 ** math.ceil(math.log2(max(too_long, rows / SAMPLE_ROLLOUTS, 1)))


def _has_false_outcome(rows: pl.DataFrame, run: StoredRun, plan: Plan) -> bool:
    """In a user's own log, whether the component guessed to be the outcome is something else.

    The signs are values far larger than the reward, or a constant value that does not help explain
    the reward.
    """
    if not plan.outcome or plan.weights or Quirk.HOME_MADE not in run.quirks:
        return False
    largest = pl.max_horizontal(pl.col("reward").abs().max(), 1)
    is_large = (pl.col("outcome").abs() > largest).any() & (pl.col("outcome").n_unique() > 3)
    if rows.select(is_large).item():
        return True  # a count, or the answer itself
    if rows["outcome"].drop_nulls().n_unique() > 1 or rows["reward"].drop_nulls().n_unique() < 2:
        return False
    others = decode_components(rows, plan.components)
    rest = pl.select(pl.lit(rows["reward"]) - pl.sum_horizontal(*others.values())).to_series()
    # With an outcome of 0 and some shaping, the reward stays below a success.
    return rest.round(6).n_unique() > 1 or bool((rows["reward"] >= plan.success_threshold).any())


def _has_calls() -> pl.Expr:
    marks = ['"calls":', '"role":"tool"']
    is_tagged = pl.col("response").str.contains("<tool_call>", literal=True)
    return pl.col("message_spans").str.contains_any(marks) | is_tagged


def _choose_text_steps(run: StoredRun) -> list[Step]:
    """Steps from all over the run. The choice rarely changes as the run grows."""
    steps = run.steps()
    if run.crosses_steps or run.rows.total() <= _SAMPLE_ROWS:
        return steps
    return steps[:: 2 ** max(0, (len(steps) // _TEXT_STEPS).bit_length() - 1)]


def _choose_steps(run: StoredRun, rows: int) -> list[Step]:
    """Steps from all over the run with about `rows` rollouts, preferring steps with advantages."""
    if run.crosses_steps:
        return run.steps()
    steps = [step for step in run.steps() if step in run.informative] or run.steps()
    return steps[:: max(1, min(sum(map(run.rows.__getitem__, steps)) // rows, len(steps) // 3))]


def _thin_out(rows: pl.DataFrame, most: int) -> pl.DataFrame:
    """About `most` rollouts: whole steps, unless one step alone is far too large."""
    steps = rows["step_number"].unique(maintain_order=True)
    stride = max(1, min(len(rows) // most, len(steps) // 3))
    rows = rows.filter(pl.col("step_number").is_in(steps.gather_every(stride).implode()))
    stride = len(rows) // (10 * most)
    return rows.filter(pl.col("group_number").rank("dense") % stride == 0) if stride > 1 else rows


def _list_declared_rewards(run: StoredRun) -> list[str]:
    """The components that the trainer's own summary lists as rewards."""
    figures = run.summary.figures if run.summary else []
    return sorted(
        {figure.name.removeprefix("components.") for figure in figures if "." in figure.name}
        & run.components
    )


def _infer_weights(
    rows: pl.DataFrame, run: StoredRun
) -> tuple[dict[str, float], WeightsAre, Found | None]:
    """The weights that best explain the advantages, or else the trainer's default: all equal."""
    from rlgroup_frames._tables.replay.weights import recover_weights

    names, declared = sorted(run.components), _list_declared_rewards(run)
    equal = dict.fromkeys(declared or list(filter(is_reward_like, names)) or names, 1.0)
    recovered = [
        recover_weights(rows, names, declared, per_component=apart) for apart in (False, True)
    ]
    rows, weights, found = _thin_out(rows, _FIT_ROWS), equal, None
    for candidate, scales in [*filter(None, recovered), (equal, [1.0])]:
        result = _fit_estimator(rows, run, candidate, scales)
        if result and (found is None or result.share > found.share):
            weights, found = candidate, result
        if found and found.share > _GOOD_ENOUGH:
            break
    if found is None or not run.informative:
        return equal, "assumed", found
    # In a group of two, normalized advantages show only which rollout won.
    only_pairs = len(rows) <= 2 * rows["group_number"].n_unique()
    return weights, "assumed" if only_pairs and len(weights) > 1 else "inferred", found


def _fit_estimator(
    rows: pl.DataFrame, run: StoredRun, weights: dict[str, float], scales: list[float]
) -> Found | None:
    if not rows["logged_advantage"].count():
        return None
    guesses = [
        Fit(name, scale, weights or None)
        for scale in scales
        for name in ESTIMATORS
        if scale == 1 or name.startswith("trl/")
    ]
    rows = apply_weights(rows, weights, skip_missing=Quirk.NO_TOTAL_REWARD in run.quirks)
    return find_best_fit(rows, run.estimator, guesses)
