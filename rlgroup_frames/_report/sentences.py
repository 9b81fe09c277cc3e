"""An audit's summary and single rollouts in words, for the terminal and the pages."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from msgspec.json import encode
from msgspec.structs import asdict

from rlgroup_frames._checks.folding import can_explain
from rlgroup_frames._checks.results import Example, Finding
from rlgroup_frames._ingest import Update
from rlgroup_frames._queries.grades import read_components
from rlgroup_frames._queries.groups import LoadedGroup, Row
from rlgroup_frames._queries.headline import Headline
from rlgroup_frames._queries.outline import Change, Lesson
from rlgroup_frames._queries.summary import Answers, RunSummary
from rlgroup_frames._report.result import Result
from rlgroup_frames._report.trends import draw_bars, format_level, format_name
from rlgroup_frames._settings import STORED_VALUES
from rlgroup_frames._transforms.answer_rules import FORMS
from rlgroup_frames._words import format_cell, list_some, pluralize, shorten, shorten_id

_MOST_STORY_LINES = 4
# Right answers lag if the reward gained this much more than they did, as a share of its range.
_LAG = 0.15
_BASIC_LACKS = ("no rewards", "no responses", "no reference answers")


def list_overview(
    result: Result, most_runs: int, most_story: int = _MOST_STORY_LINES
) -> Iterator[tuple[str, str]]:
    """Labeled lines: what was read, how the reward moved, what was learned and what changed."""
    runs = result.runs
    yield from (("Settings", text) for text in _list_settings(result))
    if len(runs) == 1:
        (run,) = runs
        yield "Read", f"{run.run_id}: {_describe_size(run)}"
        yield from _list_guesses(runs)
        yield (
            "Reward",
            describe_reward(run) + (f"; {_describe_weights(run)}" if run.reward_weights else ""),
        )
        sources = run.outline.sources
        for own in sources[:most_story]:
            yield "", f"{shorten(own.data_source or '', 24)}: {_describe_ends(own, run)}"
        if 0 < most_story < len(sources):
            yield "", f"and {pluralize(len(sources) - most_story, 'more source')} (see audit.json)"
        if run.replay or run.sampled:
            yield "Replay", _describe_replay(run)
    else:
        yield "Read", f"{len(runs)} runs, {pluralize(sum(r.rollouts for r in runs), 'rollout')}"
        for run in runs[:most_runs]:
            replay = f"; {_describe_replay(run)}" if run.replay else ""
            yield (
                "Run",
                f"{run.run_id}: {_describe_size(run)}; reward {describe_reward(run)}{replay}",
            )
        if 0 < most_runs < len(runs):
            yield "Run", f"{len(runs) - most_runs:,} more are in audit.json and the tables"
        yield from _list_guesses(runs)
    # Learning is judged among siblings, so leave it out if groups mix prompts.
    doubts = any(c.name == "mixed-prompt-group" and can_explain(c) for c in result.checks)
    mixed = {lead.run_id for lead in result.leads if doubts and lead.check == "mixed-prompt-group"}
    included = runs if len(runs) == 1 else runs[:most_runs]
    learned = [
        [] if r.run_id in mixed else list(map(_describe_lesson, r.outline.taught)) for r in included
    ]
    yield from islice(_label_runs("Learned", included, learned, len(runs) > 1), most_story)
    changes = [list(map(_describe_change, r.outline.changes)) for r in included]
    if len(runs) == 1 and (more := runs[0].outline.more_changes):
        changes[0].append(f"and {more} more (see rlgroup changes)")
    yield from islice(_label_runs("Changed", included, changes, len(runs) > 1), most_story)


def list_notes(result: Result) -> Iterator[tuple[str, str]]:
    """Labeled lines: what was left out, what happened to the store, and other caveats."""
    yield from (("Left out", text) for text in _list_left_out(result))
    yield from (("Store", text) for text in _describe_update(result.update))
    caveats = (note for run in result.runs for note in run.caveats if note not in run.usual_caveats)
    yield from (("Note", caveat) for caveat in dict.fromkeys(caveats))
    if curves := [shorten_path(path) for run in result.runs for path in run.curves]:
        yield "Curves", f"the trainer's metrics, from {list_some(curves, 2)}"


def list_details(result: Result) -> Iterator[tuple[str, str]]:
    """The lines that follow the overview where there is room for them."""
    if len(result.runs) == 1:
        (run,) = result.runs
        if run.reward_mean is not None:
            low, high = map(format_cell, run.reward_range)
            yield "Range", f"rewards from {low} to {high} ({run.reward_range_is})"
        if run.answers:
            yield (
                "Answers",
                "; ".join(_describe_answers(part, len(run.answers) > 1) for part in run.answers),
            )
        if not (run.replay or run.sampled):
            yield "Replay", _describe_replay(run)
    yield from list_notes(result)
    usual = dict.fromkeys(caveat for run in result.runs for caveat in run.usual_caveats)
    yield from (("Note", caveat) for caveat in usual)


def suggest_logging(result: Result) -> str:
    """Name the basic field that the user's own log lacks. A trainer's dumps get no such hint."""
    lacks = group_skipped(result)
    lack = next((lack for lack in lacks if lack in _BASIC_LACKS), None)
    if lack is None or not any(run.is_home_made for run in result.runs):
        return ""
    skipped = pluralize(sum(map(len, lacks.values())), "check")
    return f"{skipped}. {_describe_gain(lack, len(lacks[lack]), result)}. See --verbose."


def _describe_gain(lack: str, n_checks: int, result: Result) -> str:
    gain = f"the {lack.removeprefix('no ')} would unlock {n_checks}"
    if any("--column" in note for run in result.runs for note in run.caveats):
        return f"Logging or mapping {gain}"
    return f"Logging {gain}" + (" on wrong grades" if lack == "no reference answers" else "")


def _label_runs(
    heading: str, runs: list[RunSummary], lines: list[list[str]], are_several: bool
) -> Iterator[tuple[str, str]]:
    """Label all lines of a single run, or the first line of each of several runs."""
    if are_several:
        named = zip(runs, lines, strict=True)
        lines = [[f"{shorten(run.run_id, 20)}: {own[0]}" for run, own in named if own]]
    for n, line in enumerate(lines[0]):
        yield "" if n else heading, line


def _describe_lesson(lesson: Lesson) -> str:
    behavior = asdict(lesson)
    where = f" in {shorten(lesson.data_source, 16)}" if lesson.data_source else ""
    trend = f"{draw_bars(lesson.trend, least_top=0.05)}  " if len(lesson.trend) > 1 else ""
    shares = f"{format_level(behavior, lesson.start)} → {format_level(behavior, lesson.end)}"
    return f"{trend}{format_name(behavior)}{where}  {shares}"


def _describe_change(change: Change) -> str:
    cause = "cause unknown" if change.cause == "unknown" else f"cause: the {change.cause}"
    return f"step {change.step}: {change.what} ({cause})"


def describe_extent(check: Finding, result: Result) -> str:
    return check.tell_extent() + (f", {check.new:,} new" if result.settings.only_new else "")


def describe_example(row: Example, several_runs: bool) -> tuple[str, str]:
    """Where an example is, and what it shows."""
    place = shorten_path(row.source_file) if row.source_file else ""
    place += f":{row.source_line}" if place and row.source_line else ""
    names = [row.run_id] if several_runs and row.run_id else []
    if row.group_id and not row.rollout_id:
        names.append(f"group {shorten_id(row.group_id)}")
    return place, ": ".join(filter(None, [", ".join(names), shorten(row.detail or "", 240)]))


def shorten_path(path: str) -> str:
    """Shorten a path: make it relative to the working folder, or keep its last two parts."""
    here = os.path.join(os.getcwd(), "")
    inside = path.removeprefix(here)
    parts = inside.split(os.sep)
    return inside if len(parts) <= 2 or len(inside) <= 40 else os.path.join("…", *parts[-2:])


def group_skipped(result: Result) -> dict[str, list[Finding]]:
    lacks = defaultdict(list)
    for check in result.checks:
        if check.status == "skipped":
            lacks[check.lack or ""].append(check)
    return dict(sorted(lacks.items(), key=lambda item: -len(item[1])))


def _list_settings(result: Result) -> Iterator[str]:
    """The settings in effect that were not on the command line, and where they came from."""

    def look_up(name: str) -> object:
        setting, _, entry = name.partition(".")
        value = getattr(result.settings, setting)
        value = value[entry] if entry else value
        if name == "behaviors":
            return {n: "(saved values only)" if v == STORED_VALUES else v for n, v in value.items()}
        return value

    def spell(names: list[str]) -> str:
        values = (encode(look_up(name)).decode() for name in names)
        return ", ".join(f"{n} = {shorten(v, 120)}" for n, v in zip(names, values, strict=True))

    origin = result.settings_origin
    if origin.file:
        yield ": ".join(filter(None, [os.path.relpath(origin.file), spell(origin.from_file)]))
    if origin.from_store:
        has_own = any(name.startswith(("patterns", "behaviors")) for name in origin.from_store)
        own = ", and --unset behaviors.NAME one behavior" if has_own else ""
        yield f"as before: {spell(origin.from_store)} (--unset NAME drops one{own})"


def _list_guesses(runs: list[RunSummary]) -> Iterator[tuple[str, str]]:
    guesses = [f"{ours} from {theirs}" for run in runs for ours, theirs in run.fields.items()]
    guesses += [f"{column} from the path" for run in runs for column in run.from_path]
    if guesses:
        yield "Fields", f"{list_some(dict.fromkeys(guesses), 8)} (--column overrides)"


def _describe_size(run: RunSummary) -> str:
    held_out = f" ({run.validation_rollouts:,} validation)" if run.validation_rollouts else ""
    steps = f" in {pluralize(run.steps, 'step')}" if run.steps else ""
    rollouts = pluralize(run.rollouts, "rollout")
    return f"{rollouts}{held_out}{steps}, {_describe_groups(run)} ({run.format})"


def _describe_groups(run: RunSummary) -> str:
    sizes = " to ".join(map(str, dict.fromkeys([run.smallest_group, run.largest_group])))
    by_position = all(key.startswith("position:") for key in run.grouped_by)
    how = "consecutive rows" if by_position else f"by {' and '.join(run.grouped_by)}"
    # Validation often samples each prompt once, which would look like broken groups.
    if run.smallest_group == 1 < run.largest_group and run.validation_rollouts:
        sizes = f"up to {run.largest_group}"
    return f"{pluralize(run.groups, 'group')} of {sizes} {how}"


def describe_reward(run: RunSummary) -> str:
    if run.reward_mean is None:
        return "none is logged"
    own = run.outline
    whole = Headline(None, own.reward, own.right_share, own.validation, own.outcome)
    return _describe_ends(whole, run) or f"mean {format_cell(run.reward_mean)}"


def _describe_ends(line: Headline, run: RunSummary) -> str:
    reward, right, parts = line.reward, line.right_share, []
    if reward:
        text = _format_ends(reward) if len(reward) > 1 else f"mean {format_cell(reward[0])}"
        if right:
            low, high = (bound or 0 for bound in run.reward_range)
            gap = (reward[-1] - reward[0]) / (high - low or 1) - (right[-1] - right[0])
            lags = reward[-1] > reward[0] and gap > _LAG
            text += ", but right answers only " if lags else ", and right answers "
            text += " → ".join(f"{share:.2f}" for share in right)
        elif line.outcome:
            name = shorten(run.metric, 40)
            text += f", and the logged {name} {_format_ends(line.outcome)}"
        parts.append(text)
    if line.validation:
        parts.append(f"validation {_format_ends(line.validation)}")
    return "; ".join(parts)


def _format_ends(ends: list[float]) -> str:
    """Format the start and end of a trend. Halves such as 0.975 round up, as readers expect."""
    is_plain = 0.05 <= max(map(abs, ends)) < 1000 or not any(ends)
    return " → ".join(f"{value + 1e-9:.2f}" if is_plain else f"{value:.3g}" for value in ends)


def _describe_answers(answers: Answers, name_sources: bool) -> str:
    sources = (
        f"{list_some(answers.data_sources)}: " if name_sources and answers.data_sources else ""
    )
    if answers.form is None:
        return f"{sources}no form of final answer fits, so none is judged"
    others = {"auto": "in any marked form", "logged": "as the scorer logged them"}
    form = FORMS[answers.form].words if answers.form in FORMS else others[answers.form]
    text = f"{sources}read {form}"
    if answers.right_share is not None:
        text += f", {answers.right_share:.0%} right"
    if answers.agreement is not None:
        text += f"; the grader agrees on {answers.agreement:.0%}"
    return text


def _describe_weights(run: RunSummary) -> str:
    terms = (
        name if w == 1 else f"{w:g} × {name}" for name, w in (run.reward_weights or {}).items()
    )
    how = run.reward_weights_are
    hints = {"assumed": "; declare them with --reward-weights", "inferred": " from the advantages"}
    hint = hints.get(how or "", "")
    if list((run.reward_weights or {}).values()) == [1]:
        return f"the reward is the component {next(terms)}"
    return f"the reward is {' + '.join(terms)} (weights {how}{hint})"


def _describe_replay(run: RunSummary) -> str:
    replay = run.replay
    if run.sampled:
        return "not possible without whole groups"
    if replay is None and run.validation_rollouts == run.rollouts:
        return "an evaluation, so nothing was trained on these rollouts"
    if replay is None:
        return f"no advantages are logged, so they are recomputed as {run.estimator}"
    if replay.estimator is None and run.grouped_by == ["nothing"]:
        return "not possible without groups"
    if replay.estimator is None and replay.is_all_zero:
        return "no group's rewards differ, so the logged advantages of 0 fit any estimator"
    if replay.estimator is None:
        return (
            "no preset explains the logged advantages; they may come from a critic or custom code"
        )
    text = f"{replay.estimator} explains the advantages of {replay.groups_explained:,} of "
    text += pluralize(replay.groups_replayed, "group")
    if replay.max_abs_error is not None:
        text += f", within {replay.max_abs_error:.1e}"
    return text + (f" (tied with {list_some(replay.ties, 3)})" if replay.ties else "")


def _list_left_out(result: Result) -> Iterator[str]:
    skipped = [
        f"{n:,} × {reason}"
        for reason, n in result.lines.skipped.items()
        if reason not in ("header", "line of a copy")
    ]
    if repeats := sum(run.repeated_rows for run in result.runs):
        skipped.append(f"{pluralize(repeats, 'row')} logged a second time")
    if skipped:
        yield ", ".join(skipped)
    if passed := result.passed_over:
        names = defaultdict(list)
        # Files that look like logs come first.
        for path, why in sorted(passed.items(), key=lambda item: item[1] == "not named like a log"):
            names[why.partition(":")[0]].append(os.path.basename(path))
        parts = (
            f"{files[0] if len(files) == 1 else pluralize(len(files), 'file')} ({why})"
            for why, files in names.items()
        )
        yield list_some(parts, 4)


def _describe_update(update: Update) -> Iterator[str]:
    if update.unchanged_files:
        parsed = pluralize(update.parsed_files, "new or changed file")
        yield f"parsed {parsed}; {update.unchanged_files:,} unchanged"
    elif update.grown_files == update.parsed_files > 0:
        yield f"parsed only the new lines of {pluralize(update.grown_files, 'file')}"
    if update.rewritten:
        yield f"rewritten: {list_some(map(shorten_path, update.rewritten))}"
    if update.moved:
        yield f"the logs have moved from {list_some(map(shorten_path, update.moved))}"
    if update.absent:
        yield f"kept the rows of {pluralize(len(update.absent), 'file')} not found this time"
    yield from update.notes


def locate_group(facts: Row) -> str:
    """A group's step, split, source and mean reward."""
    parts = [
        "" if facts["step"] is None else f"step {facts['step']}",
        "validation" if facts["split"] == "validation" else "",
        shorten(facts["data_source"] or "", 60),
        f"mean reward {format_cell(facts['reward_mean'])}",
    ]
    return " · ".join(filter(None, parts))


def describe_rollout(row: Row) -> list[str]:
    """A rollout's reward, advantage, flags, and file and line."""
    parts = [f"reward {format_cell(row['reward'])}", f"advantage {format_cell(row['advantage'])}"]
    if row["logged_advantage"] is not None:
        logged = format_cell(row["logged_advantage"])
        parts[1] += (
            " as logged" if logged == format_cell(row["advantage"]) else f", logged {logged}"
        )
    marks = {"errored": row["status"] == "error", "truncated": row["finish_reason"] == "length"}
    marks["masked"] = row["masked"]
    place = f"{os.path.basename(row['source_file'])}:{row['source_line']}"
    return [*parts, *(mark for mark, applies in marks.items() if applies), place]


def list_components(row: Row) -> str:
    parts = read_components(row).items()
    return list_some((f"{shorten(name, 40)} {format_cell(value)}" for name, value in parts), 24)


def describe_mark(mark: Row) -> str:
    """A behavior's name, with its value if that is a number, and its quote."""
    value = "" if mark["value"] == 1 else f" {format_cell(mark['value'])}"
    quote = f': "{shorten(" ".join(mark["quote"].split()), 200)}"' if mark["quote"] else ""
    return f"{shorten(mark['name'], 60)}{value}{quote}"


def describe_divergence(group: LoadedGroup) -> str:
    if len(group.prompts) > 1:
        return "already differ in their prompts"
    return f"diverge in turn {group.shared[-1].turn + 1 if group.shared else 1}"


def format_response(row: Row) -> str:
    return str(row["response"] or ("(no text stored)" if row["response"] is None else "(empty)"))


def describe_call(row: Row) -> str:
    """Whether a model call was kept for training, and whether it failed."""
    fate = {None: "deduplicated", True: "kept", False: "kept, not trainable"}[row["trainable"]]
    marks = [fate, "failed"] if row["status"] == "error" else [fate]
    if row["attempt_id"] != "0":
        marks.append(f"attempt {shorten(row['attempt_id'], 20)}")
    return ", ".join(marks)
