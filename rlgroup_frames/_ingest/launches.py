"""Tell a run's launches apart, by what was written again in the place of stored logs.

A trainer that writes other rows for a step that the run already has was launched again. What the
run held from that step on becomes a launch of its own. Nothing is dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

from rlgroup_frames._ingest.falls import SIZE_SLACK
from rlgroup_frames._ingest.find import LOG_NAME
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._ingest.overlaps import are_shards, shard_of, shared_rows
from rlgroup_frames._ingest.restarts import rows_by_count
from rlgroup_frames._io.files import exists
from rlgroup_frames._store.manifest import Log, StepCount, StepKey


@dataclass
class History:
    """The logs of one run, as an audit finds them."""

    logs: list[Log]
    # Those that are no longer at their path, and the files that now hold all the rows of some.
    gone: set[Log]
    successors: dict[Log, Log]
    # The logs with newly parsed rows, and what the store had of each at its path.
    changed: dict[Log, Log | None]
    modified: dict[str, float]
    prints: Fingerprints
    _sizes: dict[Log, Counter[StepKey]] = field(default_factory=dict)
    _stored_sizes: dict[tuple[str, ...], Counter[StepKey]] = field(default_factory=dict)

    def sizes(self, log: Log) -> Counter[StepKey]:
        """The rows in each step of a log that belonged to the latest launch."""
        if log not in self._sizes:
            self._sizes[log] = _sizes(count for count in log.step_counts() if not count.launch)
        return self._sizes[log]

    def was_rotated(self, log: Log) -> bool:
        """Whether a log that another has taken the place of is still there, under a new name."""
        return log in self.successors or log not in self.gone

    def stored_sizes(self, log: Log) -> Counter[StepKey]:
        """The same for all that the run held before this audit, less other workers' shards."""
        if (shard := shard_of(log)) not in self._stored_sizes:
            stored = (self.changed.get(one, one) for one in self.logs if not are_shards(one, log))
            counts = (count for one in stored if one for count in one.step_counts())
            self._stored_sizes[shard] = _sizes(c for c in counts if not c.launch and not c.copied)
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
    """What the changed logs say of the steps that the run had."""

    logs: set[Log] = field(default_factory=set)
    # By `run_id`: the step to which the trainer went back.
    back_to: dict[str | None, int] = field(default_factory=dict)
    # Single steps that were written again, with the logs that held them.
    replaced: set[tuple[Log, StepKey]] = field(default_factory=set)


def set_apart(history: History) -> list[Log]:
    """Give superseded rows the number of a launch. Returns the logs that superseded any."""
    for log, before in history.changed.items():
        if before:
            _carry_over(before, log)
    rewrite = _Rewrite()
    _follow_earlier_launches(history, rewrite, 0)
    for new, olds in _predecessors(history).items():
        _compare(new, olds, history, rewrite)
    launch = 1 + max((c.launch for log in history.logs for c in log.step_counts()), default=0)
    others = [log for log in history.logs if log not in rewrite.logs]
    for log in others if rewrite.logs else ():
        stored = history.changed.get(log, log)
        held = _sizes(stored.step_counts()) if stored else Counter()
        for count in log.step_counts():
            first = rewrite.back_to.get(count.run_id)
            is_later = first is not None and count.step is not None and count.step >= first
            is_over = is_later and count.key in held
            if not count.launch and (is_over or (log, count.key) in rewrite.replaced):
                count.launch = launch
    for old, new in history.successors.items():
        if new not in rewrite.logs:
            _carry_over(old, new)
    if rewrite.logs:
        _follow_earlier_launches(history, rewrite, launch)
    return [log for log in history.logs if log in rewrite.logs]


def _predecessors(history: History) -> dict[Log, list[Log]]:
    """For each changed log, the stored ones in whose place it may have been written."""
    by_name = defaultdict[str, list[Log]](list)
    by_step = defaultdict[StepKey, list[Log]](list)
    for old in (log for log in history.logs if log in history.gone and history.sizes(log)):
        by_name[old.layout.name].append(old)
        for key in history.sizes(old) if old not in history.successors else ():
            by_step[key].append(old)
    rotated = defaultdict[str, list[Log]](list)
    for old in (log for log in history.logs if log not in history.changed):
        if (ending := LOG_NAME.search(old.path)) and ending["rotation"]:
            rotated[old.path[: ending.start("after")]].append(old)
    found = {}
    for new, before in history.changed.items():
        named = [
            old
            for old in by_name[new.layout.name]
            if history.successors.get(old) is not new
            and (old.path == new.path or not exists(old.path))
        ]
        earlier = rotated[new.path] if before is None else []
        # Under another name, only a new file that overfills a deleted step starts it again.
        others = {
            old: None
            for key in (history.sizes(new) if before is None else ())
            if by_step[key] and _overfills(new, key, history)
            for old in by_step[key]
            if old.layout.updates == new.layout.updates and not are_shards(old, new)
            if old.path in history.modified or not exists(old.path)
        }
        if olds := list(dict.fromkeys([*named, *earlier, *others])):
            found[new] = olds
    return found


def _compare(new: Log, olds: list[Log], history: History, rewrite: _Rewrite) -> None:
    """Note the steps in which a log departs from those that were in its place."""
    holders = defaultdict[StepKey, list[Log]](list)
    for old in olds:
        for key in history.sizes(old):
            holders[key].append(old)
    own, prints = history.sizes(new), history.prints
    same = {
        key
        for key in own
        for old in history.holders[key]
        if not are_shards(old, new) and shared_rows(old, new, key, prints)
    }
    agreed, reached = _last_steps(same), _last_steps(key for key in holders if holders[key])
    for key in (key for key in own if key not in same):
        run_id, split, step = key
        if step is None:
            differs = any(_replaces(old, new, key, history) for old in holders[key])
        elif holders[key]:
            differs = not _completes(new, key, holders[key], history)
        else:
            differs = agreed.get((run_id, split), -1) < step < reached.get((run_id, split), -1)
        if not differs:
            continue
        rewrite.logs.add(new)
        rewrite.replaced.update((old, key) for old in holders[key])
        # An edit, or an evaluation that is run again, says nothing about the steps after it.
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


def _completes(new: Log, key: StepKey, olds: list[Log], history: History) -> bool:
    """Whether a log holds the rest of a step in which it was rotated."""
    if new.layout.step is not None:
        return False
    stored, added = history.stored_sizes(new), history.sizes(new)
    steps = [k[2] for k in stored if k[:2] == key[:2] and k[2] is not None]
    if key[2] == min(steps, default=0) < max(steps, default=0):
        return False
    usual = max(_sizes_beside(stored, key) + _sizes_beside(added, key), default=0)
    before = history.changed[new]
    elsewhere = stored[key] - (history.sizes(before)[key] if before else 0)
    if elsewhere + added[key] <= usual:
        return True
    # Steps may differ in size, so other prompts beside a rotated file are taken for the rest.
    return (
        key[2] == max(steps, default=None)
        and not 0 < usual <= max(elsewhere, added[key])
        and any(map(history.was_rotated, olds))
        and not any(_same_prompts(old, new, key, history) for old in olds)
    )


def _overfills(new: Log, key: StepKey, history: History) -> bool:
    """Whether a step that was as large as any other gets still more rows."""
    stored = history.stored_sizes(new)
    usual = max(_sizes_beside(stored, key), default=0)
    return key[2] is not None and 0 < SIZE_SLACK * usual < stored[key] + history.sizes(new)[key]


def _replaces(old: Log, new: Log, key: StepKey, history: History) -> bool:
    """Whether a log without steps was written over another, or asks its prompts again."""
    is_in_place = old.path == new.path or _same_prompts(old, new, key, history)
    return is_in_place and not history.was_rotated(old)


def _same_prompts(old: Log, new: Log, key: StepKey, history: History) -> bool:
    """Whether most prompts that one of two logs has in a step are in the other."""
    before, after = (set(history.prints.step(log, key)["prompt"]) for log in (old, new))
    return 2 * len(before & after) > min(len(before), len(after))


def _has_same_responses(old: Log, new: Log, key: StepKey, prints: Fingerprints) -> bool:
    before, after = (Counter(prints.step(log, key)["response"]) for log in (old, new))
    return prints.has_responses(new) and len(after) > 1 and after <= before


def _carry_over(old: Log, new: Log) -> None:
    """Rows that were parsed again stay in their launch."""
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


def _follow_earlier_launches(history: History, rewrite: _Rewrite, launch: int) -> None:
    """Find what new files hold of earlier launches: copies, and steps that no audit had seen."""
    earlier = defaultdict[StepKey, dict[Log, int]](dict)
    for log in history.logs:
        for count in (count for count in log.step_counts() if count.launch):
            earlier[count.key][log] = count.launch
    if not earlier:
        return
    last = max((key[2] or 0 for key, logs in earlier.items() if launch in logs.values()), default=0)
    reached = max((step or 0 for log in rewrite.logs for step in log.steps()), default=0)
    began = min((history.modified[log.path] for log in rewrite.logs), default=0)
    # A log that takes the place of the latest launch is a new one, even with an earlier seed.
    gone = history.gone.intersection(history.logs) if not rewrite.logs else set()
    displaced = {(old.path, key) for old in gone for key in history.sizes(old)}

    @cache
    def launches_of(log: Log) -> dict[StepKey, dict[int, set[int]]]:
        """One log may hold a step several times, once for each launch."""
        found = defaultdict[StepKey, dict[int, set[int]]](dict)
        for count, rows in rows_by_count(log, history.prints):
            found[count.key].setdefault(count.launch, set()).update(rows)
        return found

    for log, before in history.changed.items():
        if log in rewrite.logs or (before and not rewrite.back_to):
            continue
        # Files beyond the new launch's reach, and older than it, were left by the one before.
        steps = [step for step in log.steps() if step is not None]
        is_left = rewrite.back_to and min(steps, default=-1) > max(last, reached)
        running = launch if is_left and history.modified[log.path] < began else 0
        for count, rows in rows_by_count(log, history.prints):
            olds = [old for old in earlier[count.key] if old is not log]
            is_trimmed = any(count.key in history.sizes(old) for old in olds)
            if (log.path, count.key) in displaced and not is_trimmed:
                continue
            copies = (
                max(launches_of(old)[count.key].items(), key=lambda item: len(item[1] & rows))[0]
                for old in olds
                if shared_rows(old, log, count.key, history.prints)
                and any(rows & theirs for theirs in launches_of(old)[count.key].values())
            )
            count.launch = count.launch or next(copies, 0 if earlier[count.key] else running)
            running = count.launch


def _sizes(counts: Iterable[StepCount]) -> Counter[StepKey]:
    sizes = Counter[StepKey]()
    for count in counts:
        sizes[count.key] += count.rows
    return sizes


def _sizes_beside(sizes: Counter[StepKey], key: StepKey) -> list[int]:
    """The sizes of the other steps of a step's split."""
    return [rows for other, rows in sizes.items() if other[:2] == key[:2] and other != key]


def _last_steps(keys: Iterable[StepKey]) -> dict[tuple[str | None, str | None], int]:
    """By `run_id` and split."""
    last: dict[tuple[str | None, str | None], int] = {}
    for run_id, split, step in keys:
        if step is not None:
            last[run_id, split] = max(step, last.get((run_id, split), step))
    return last
