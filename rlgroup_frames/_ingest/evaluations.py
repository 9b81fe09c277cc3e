"""Stop and ask where a trainer seems to have logged its evaluations as training."""

from collections import Counter, defaultdict
from collections.abc import Collection

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.places import RunKey
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._store.manifest import Log, Manifest
from rlgroup_frames._words import format_column_flags, list_some
from rlgroup_frames.schema._quirks import Quirk

_LEAST_EVALUATIONS = 3


def refuse_unmarked_evaluations(
    manifest: Manifest, changed: Collection[Log], prints: Fingerprints
) -> None:
    """Checks only runs without the trainer's summary file, which would list the evaluations."""
    runs = defaultdict[RunKey, list[Log]](list)
    for log in manifest.counted():
        may_hide = Quirk.EVALUATION_OVERWRITES in FORMATS[log.layout.format].quirks
        summary = FORMATS[log.layout.format].summary_file
        is_split_known = log.run.root in manifest.summaries or "split" in log.layout.fixed
        if may_hide and summary and not is_split_known:
            runs[log.run].append(log)
    for run, logs in runs.items():
        if any(log in changed for log in logs) and (steps := _find_evaluations(logs, prints)):
            raise RlgroupError(
                f"{run.root}: steps {list_some(steps, 3)} look like evaluations that were "
                "logged as "
                "training: they end with a prompt that no other step has. Put the trainer's "
                "trainer_state.json or a checkpoint beside the completions. Or, to count all "
                f"rows as training, give {format_column_flags({'split': 'text:train'})}."
            )


def _find_evaluations(logs: list[Log], prints: Fingerprints) -> list[int]:
    """Evenly spaced steps that end with the same prompt, which appears in no other step."""
    endings, asked_in = dict[int, int](), defaultdict[int, set[int]](set)
    for log in logs:
        for count in log.step_counts():
            if count.step is not None and count.split != "validation" and not count.launch:
                prompts = prints.step(log, count.key)["prompt"]
                endings[count.step] = prompts[-1]
                for prompt in prompts.unique():
                    asked_in[prompt].add(count.step)
    times = Counter(endings.values())
    for prompt, n in times.most_common(1):
        steps = sorted(asked_in[prompt])
        if n < _LEAST_EVALUATIONS or n != len(steps):
            continue
        is_regular = steps == [
            step for step in sorted(endings) if step % (steps[1] - steps[0]) == 0
        ]
        # Without shuffling, training steps also repeat their last prompt, once per epoch.
        others = [times[other] for other in endings.values() if other != prompt]
        if is_regular and 2 * others.count(1) > len(others):
            return steps
    return []
