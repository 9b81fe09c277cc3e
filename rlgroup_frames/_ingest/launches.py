"""Detect restarts from log files that were overwritten since the last audit.

A *launch* is one start of the trainer. If a trainer writes different rows for a step that the run
already has, it was restarted. The run's old rows from that step on then get a launch number, and
become the run `NAME~launchN`. Nothing is dropped. `restarts.py` handles restarts inside one file.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

from rlgroup_frames._ingest.falls import SIZE_SLACK
from rlgroup_frames._ingest.find import strip_rotation
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._ingest.overlaps import are_shards, find_shared_rows, parse_shard
from rlgroup_frames._ingest.restarts import hash_rows_by_count
from rlgroup_frames._io.files import exists
from rlgroup_frames._store.manifest import Log, StepCount, StepKey, find_last_launch


@dataclass
class History:
    """The logs of one run, as an audit finds them."""

    logs: list[Log]
    # The stored logs that are no longer at their path.
    gone: set[Log]
    # For some of those, the new file that now has all their rows.
    successors: dict[Log, Log]
    # The logs with newly parsed rows, each with its entry before this audit, if it had one.
    changed: dict[Log, Log | None]
    modified: dict[str, float]
    prints: Fingerprints
    _sizes: dict[Log, Counter[StepKey]] = field(default_factory=dict)
    _stored_sizes: dict[tuple[str, ...], Counter[StepKey]] = field(default_factory=dict)

    def sizes(self, log: Log) -> Counter[StepKey]:
        """The number of current rows in each step of a log."""
        if log not in self._sizes:
            self._sizes[log] = _count_rows(count for count in log.step_counts() if not count.launch)
        return self._sizes[log]

    def was_rotated(self, log: Log) -> bool:
        """Whether a log that was replaced at its path still exists under a new name."""
        return log in self.successors or log not in self.gone

    def stored_sizes(self, log: Log) -> Counter[StepKey]:
        """The run's rows per step before this audit, without shards other than this log's."""
        if (shard := parse_shard(log)) not in self._stored_sizes:
            stored = (self.changed.get(one, one) for one in self.logs if not are_shards(one, log))
            counts = (count for one in stored if one for count in one.step_counts())
            self._stored_sizes[shard] = _count_rows(
                c for c in counts if not c.launch and not c.copied
            )
        return self._stored_sizes[shard]

    @cached_property
    def holders(self) -> dict[StepKey, list[Log]]:
        """The stored logs that hold each step of the latest launch."""
        holders = defaultdict[StepKey, list[Log]](list)
        for log in (log for log in self.logs if log not in self.changed):
            for key in self.sizes(log):
                holders[key].append(log)
        return holders


@dataclass
class _Rewrite:
    """Which stored steps the changed logs have overwritten."""

    logs: set[Log] = field(default_factory=set)
    # By `run_id`: the step to which the trainer went back.
    back_to: dict[str | None, int] = field(default_factory=dict)
    # Single steps that were written again, with the logs that held them.
    replaced: set[tuple[Log, StepKey]] = field(default_factory=set)


def mark_replaced_rows(history: History) -> list[Log]:
    """Give a launch number to the rows that were replaced. Returns the logs that replaced any."""
    for log, before in history.changed.items():
        if before:
            _copy_launches(before, log)
    rewrite = _Rewrite()
    _assign_earlier_launches(history, rewrite, 0)
    for new, olds in _find_predecessors(history).items():
        _compare(new, olds, history, rewrite)
    launch = 1 + find_last_launch(history.logs)
    others = [log for log in history.logs if log not in rewrite.logs]
    for log in others if rewrite.logs else ():
        stored = history.changed.get(log, log)
        held = _count_rows(stored.step_counts()) if stored else Counter()
        for count in log.step_counts():
            first = rewrite.back_to.get(count.run_id)
            is_later = first is not None and count.step is not None and count.step >= first
            is_over = is_later and count.key in held
            if not count.launch and (is_over or (log, count.key) in rewrite.replaced):
                count.launch = launch
    for old, new in history.successors.items():
        if new not in rewrite.logs:
            _copy_launches(old, new)
    if rewrite.logs:
        _assign_earlier_launches(history, rewrite, launch)
    return [log for log in history.logs if log in rewrite.logs]


def _find_predecessors(history: History) -> dict[Log, list[Log]]:
    """For each changed log, the stored logs that it may have replaced."""
    by_name = defaultdict[str, list[Log]](list)
    by_step = defaultdict[StepKey, list[Log]](list)
    for old in (log for log in history.logs if log in history.gone and history.sizes(log)):
        by_name[old.layout.name].append(old)
        for key in history.sizes(old) if old not in history.successors else ():
            by_step[key].append(old)
    rotated = defaultdict[str, list[Log]](list)
    for old in (log for log in history.logs if log not in history.changed):
        if (live_path := strip_rotation(old.path)) != old.path:
            rotated[live_path].append(old)
    found = {}
    for new, before in history.changed.items():
        named = [
            old
            for old in by_name[new.layout.name]
            if history.successors.get(old) is not new
            and (old.path == new.path or not exists(old.path))
        ]
        earlier = rotated[new.path] if before is None else []
        # A file with a new name replaces a deleted log only if both together overfill a step.
        others = {
            old: None
            for key in (history.sizes(new) if before is None else ())
            if by_step[key] and _overfills_step(new, key, history)
            for old in by_step[key]
            if old.layout.updates == new.layout.updates and not are_shards(old, new)
            if old.path in history.modified or not exists(old.path)
        }
        if olds := list(dict.fromkeys([*named, *earlier, *others])):
            found[new] = olds
    return found


def _compare(new: Log, olds: list[Log], history: History, rewrite: _Rewrite) -> None:
    """Record in `rewrite` the steps in which a log differs from its predecessors."""
    holders = defaultdict[StepKey, list[Log]](list)
    for old in olds:
        for key in history.sizes(old):
            holders[key].append(old)
    own, prints = history.sizes(new), history.prints
    same = {
        key
        for key in own
        for old in history.holders[key]
        if not are_shards(old, new) and find_shared_rows(old, new, key, prints)
    }
    agreed, reached = (
        _find_last_steps(same),
        _find_last_steps(key for key in holders if holders[key]),
    )
    for key in (key for key in own if key not in same):
        run_id, split, step = key
        if step is None:
            differs = any(_replaces_log(old, new, key, history) for old in holders[key])
        elif holders[key]:
            differs = not _completes_step(new, key, holders[key], history)
        else:
            differs = agreed.get((run_id, split), -1) < step < reached.get((run_id, split), -1)
        if not differs:
            continue
        rewrite.logs.add(new)
        rewrite.replaced.update((old, key) for old in holders[key])
        # Regrading a step, or rerunning an evaluation, does not replace the later training steps.
        is_edit = any(_has_same_responses(old, new, key, prints) for old in holders[key])
        if step is None or step < agreed.get((run_id, split), -1) or is_edit:
            continue
        if split == "validation":
            later = (k for k in holders if k[:2] == key[:2] and (k[2] or 0) > step)
            rewrite.replaced.update((old, k) for k in later for old in holders[k])
        else:
            rewrite.back_to[run_id] = min(step, rewrite.back_to.get(run_id, step))
    if new in rewrite.logs:
        # Rows without a step go with the rest of their file.
        stepless = (key for key in holders if key[2] is None and key not in same)
        rewrite.replaced.update((old, key) for key in stepless for old in holders[key])


def _completes_step(new: Log, key: StepKey, olds: list[Log], history: History) -> bool:
    """Whether a log holds the rest of a step during which the file was rotated."""
    if new.layout.step is not None:
        return False
    stored, added = history.stored_sizes(new), history.sizes(new)
    steps = [k[2] for k in stored if k[:2] == key[:2] and k[2] is not None]
    if key[2] == min(steps, default=0) < max(steps, default=0):
        return False
    usual = max(_list_other_sizes(stored, key) + _list_other_sizes(added, key), default=0)
    before = history.changed[new]
    elsewhere = stored[key] - (history.sizes(before)[key] if before else 0)
    if elsewhere + added[key] <= usual:
        return True
    # Steps may differ in size. So after a rotation, new prompts count as the rest of the step.
    return (
        key[2] == max(steps, default=None)
        and not 0 < usual <= max(elsewhere, added[key])
        and any(map(history.was_rotated, olds))
        and not any(_has_same_prompts(old, new, key, history) for old in olds)
    )


def _overfills_step(new: Log, key: StepKey, history: History) -> bool:
    """Whether a log's rows would make a step much larger than any other step."""
    stored = history.stored_sizes(new)
    usual = max(_list_other_sizes(stored, key), default=0)
    return key[2] is not None and 0 < SIZE_SLACK * usual < stored[key] + history.sizes(new)[key]


def _replaces_log(old: Log, new: Log, key: StepKey, history: History) -> bool:
    """Whether a log without steps was written over another, or repeats its prompts."""
    is_in_place = old.path == new.path or _has_same_prompts(old, new, key, history)
    return is_in_place and not history.was_rotated(old)


def _has_same_prompts(old: Log, new: Log, key: StepKey, history: History) -> bool:
    """Whether most prompts that one of two logs has in a step are in the other."""
    before, after = (set(history.prints.step(log, key)["prompt"]) for log in (old, new))
    return 2 * len(before & after) > min(len(before), len(after))


def _has_same_responses(old: Log, new: Log, key: StepKey, prints: Fingerprints) -> bool:
    before, after = (Counter(prints.step(log, key)["response"]) for log in (old, new))
    return prints.has_responses(new) and len(after) > 1 and after <= before


def _copy_launches(old: Log, new: Log) -> None:
    """Give rows that were parsed again the launch numbers that they had before."""
    # For each step: where its rows of each earlier launch end.
    ends, done = defaultdict[StepKey, list[tuple[int, int]]](list), Counter[StepKey]()
    for count in (count for count in old.step_counts() if count.launch):
        done[count.key] += count.rows
        ends[count.key].append((done[count.key], count.launch))
    done.clear()
    for count in new.step_counts():
        launches = (launch for end, launch in ends[count.key] if done[count.key] < end)
        count.launch = count.launch or next(launches, 0)
        done[count.key] += count.rows


def _assign_earlier_launches(history: History, rewrite: _Rewrite, launch: int) -> None:
    """Mark rows of new files that belong to earlier launches: copies, and unaudited steps."""
    earlier = defaultdict[StepKey, dict[Log, int]](dict)
    for log in history.logs:
        for count in (count for count in log.step_counts() if count.launch):
            earlier[count.key][log] = count.launch
    if not earlier:
        return
    last = max((key[2] or 0 for key, logs in earlier.items() if launch in logs.values()), default=0)
    reached = max((step or 0 for log in rewrite.logs for step in log.steps()), default=0)
    began = min((history.modified[log.path] for log in rewrite.logs), default=0)
    # A log that overwrites current rows is a new launch, even if it repeats an earlier one's rows.
    gone = history.gone.intersection(history.logs) if not rewrite.logs else set()
    displaced = {(old.path, key) for old in gone for key in history.sizes(old)}

    @cache
    def hash_rows_by_launch(log: Log) -> dict[StepKey, dict[int, set[int]]]:
        """Row hashes by step and launch. One log may hold a step once for each launch."""
        found = defaultdict[StepKey, dict[int, set[int]]](dict)
        for count, rows in hash_rows_by_count(log, history.prints):
            found[count.key].setdefault(count.launch, set()).update(rows)
        return found

    for log, before in history.changed.items():
        if log in rewrite.logs or (before and not rewrite.back_to):
            continue
        # A file that is older than the new launch, but has later steps, is from the old launch.
        steps = log.known_steps()
        is_left = rewrite.back_to and min(steps, default=-1) > max(last, reached)
        running = launch if is_left and history.modified[log.path] < began else 0
        for count, rows in hash_rows_by_count(log, history.prints):
            olds = [old for old in earlier[count.key] if old is not log]
            is_trimmed = any(count.key in history.sizes(old) for old in olds)
            if (log.path, count.key) in displaced and not is_trimmed:
                continue
            copies = (
                max(
                    hash_rows_by_launch(old)[count.key].items(),
                    key=lambda item: len(item[1] & rows),
                )[0]
                for old in olds
                if find_shared_rows(old, log, count.key, history.prints)
                and any(rows & theirs for theirs in hash_rows_by_launch(old)[count.key].values())
            )
            count.launch = count.launch or next(copies, 0 if earlier[count.key] else running)
            running = count.launch


def _count_rows(counts: Iterable[StepCount]) -> Counter[StepKey]:
    sizes = Counter[StepKey]()
    for count in counts:
        sizes[count.key] += count.rows
    return sizes


def _list_other_sizes(sizes: Counter[StepKey], key: StepKey) -> list[int]:
    """The sizes of the other steps of a step's split."""
    return [rows for other, rows in sizes.items() if other[:2] == key[:2] and other != key]


def _find_last_steps(keys: Iterable[StepKey]) -> dict[tuple[str | None, str | None], int]:
    """The highest step of each `run_id` and split."""
    last: dict[tuple[str | None, str | None], int] = {}
    for run_id, split, step in keys:
        if step is not None:
            last[run_id, split] = max(step, last.get((run_id, split), step))
    return last
