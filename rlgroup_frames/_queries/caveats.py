"""Notes on how a run was read: what its log cannot show, and guesses that a flag overrides."""

from collections import Counter
from collections.abc import Iterator

from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._settings import Settings
from rlgroup_frames._words import format_column_flags, pluralize
from rlgroup_frames.schema._quirks import Quirk

_UNRECOGNIZED = {
    "task_id": "No prompt, task or group was recognized, so no siblings are compared.",
    "components": "No breakdown of the reward was recognized, so only the total is examined.",
    "response": "No response was recognized, so no text is checked.",
    "step": "No step was recognized, so nothing is tracked over time.",
    "data_source": "No data source was recognized, so a fault in one source is harder to find.",
}


def are_one_run(runs: list[Row]) -> bool:
    """Whether the runs look like the steps of one run: each is one file with a different step."""
    is_lone = [
        Quirk.HOME_MADE in run["quirks"] and run["files"] == run["steps"] == 1 for run in runs
    ]
    return len(runs) > 2 and all(is_lone) and len({run["first_step"] for run in runs}) == len(runs)


def list_usual_caveats(run: Row, settings: Settings) -> list[str]:
    """The notes that apply to every log of this format and grouping."""
    known = parse_object(run["caveats"]) or {}
    groupings = run["grouped_by"] if settings.group_by == "auto" else []
    return [known[grouping] for grouping in groupings if grouping in known]


def list_caveats(
    run: Row, counts: Counter[tuple[str, str]], settings: Settings, is_scattered: bool
) -> Iterator[str]:
    """The notes on one run: a row of `runs` with its totals. `counts` come from `coverage`."""
    if is_scattered:
        yield (
            "Each run here has a single step, and no two share one. If they are really one run, "
            "join them with --column run_id=text:NAME."
        )
    suggested = parse_object(run["suggested"]) or {}
    for column, field in suggested.items():
        flag = format_column_flags({column: field})
        yield f"{_UNRECOGNIZED[column]} If {field} holds it, audit with {flag}."
    if run["grouped_by"] == ["nothing"] and "task_id" not in suggested:
        yield f"{_UNRECOGNIZED['task_id']} --group-by names the field that siblings share."
    known = parse_object(run["caveats"]) or {}
    if "unknown prompts" in known and counts[run["run_id"], "prompt_key"] < run["rollouts"]:
        yield known["unknown prompts"]
    if "shared texts" in known and run["shares_texts"]:
        yield known["shared texts"]
    # Steps that repeat a batch generated nothing, so they are not missing.
    is_reused = 2 * counts[run["run_id"], "repeated_rows"] > run["rollouts"]
    if "spaced steps" in known and (run["interval"] or 1) > 1 and not is_reused:
        yield known["spaced steps"].format(run["interval"])
    is_uneven = run["is_uneven"] or counts[run["run_id"], "turn"]
    if "uneven batches" in known and is_uneven and not counts[run["run_id"], "logged_advantage"]:
        yield known["uneven batches"]
    if run["length_cap"] and settings.length_cap is None:
        yield (
            f"Many responses end at {run['length_cap']}, so those count as cut off. "
            "--length-cap overrides that."
        )
    if uneven := counts[run["run_id"], "uneven_turns"]:
        yield (
            f"In {pluralize(uneven, 'rollout')} the turns' rewards differ. The last turn's is used."
        )
    if run["sampled"]:
        yield (
            "The log holds only a sample of each group, so nothing is concluded about gradients. "
            "--whole-groups overrides that."
        )
    if run["has_examples"]:
        yield "Assistant turns that are identical across conversations count as part of the prompt."
