"""Set apart the launches that follow each other in one log, or in the files it was rotated to."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._ingest.falls import Fall, find_falls
from rlgroup_frames._ingest.find import LOG_NAME
from rlgroup_frames._ingest.fingerprints import FALLS, Fingerprints
from rlgroup_frames._ingest.overlaps import are_shards, cut, shared_rows
from rlgroup_frames._io.records import Record
from rlgroup_frames._store.manifest import Log, PartRows, StepCount, StepKey
from rlgroup_frames._words import column_flags
from rlgroup_frames.schema._quirks import Quirk

_KEY = ["run_id", "split", "step"]
# A log may have as many launches as steps, or else this many.
_FEW_FALLS = 16
_IS_TRAINING = pl.col("split").ne_missing("validation")


class _Piece(NamedTuple):
    log: Log
    rows: PartRows
    own_run: str


def cut_at_falls(log: Log, prints: Fingerprints) -> None:
    """List a log's rows in pieces where a launch may begin, so that each can be marked alone."""
    if not _may_restart([log]):
        return
    for chunk in log.chunks:
        parts = []
        for rows in chunk.parts:
            if len(rows.steps) > 1 and prints.falls(rows):
                frame = prints.of_part(rows, chunk.run_id)
                parts += cut(rows, frame, _stretches(frame))
            else:
                parts.append(rows)
        chunk.parts = parts


def _stretches(frame: pl.DataFrame) -> list[int]:
    """A number per row, which rises where the steps go back."""
    numbers = frame.select(FALLS.fill_null(False).cum_sum()).to_series()
    # Logs whose steps go back all the time would fall into countless pieces.
    most = max(_FEW_FALLS, frame["step"].n_unique())
    return numbers.to_list() if numbers[-1] <= most else [0] * len(frame)


def set_restarts_apart(
    logs: list[Log], changed: Collection[Log], modified: dict[str, float], prints: Fingerprints
) -> bool:
    """Give a launch to the rows of a run that a restart has superseded. True if there are any."""
    found = False
    for chain in _chains(logs, modified, prints):
        if not any(log in changed for log in chain) or not _may_restart(chain):
            continue
        if not _goes_back(chain):
            continue
        # Evaluations are run in any order, so alone they show no restart.
        held_out = _is_held_out(chain)
        if held_out and not any(count.launch for log in logs for count in log.step_counts()):
            continue
        pieces = [_Piece(log, r, c.run_id) for log in chain for c in log.chunks for r in c.parts]
        pieces = [piece for piece in pieces if piece.rows.steps]
        peers = chain if held_out else [log for log in logs if not are_shards(log, chain[0])]
        rows = _current_rows(pieces, prints)
        judged = rows if held_out else rows.filter(_IS_TRAINING)
        for (run_id,), own in judged.partition_by("run_id", as_dict=True).items():
            if own["step"].is_sorted():
                continue
            for fall in find_falls(own, partial(_fields, rows, pieces, prints)):
                if fall.verdict != "unknown":
                    found |= _mark(fall, run_id, rows, pieces, peers, prints)
                elif not held_out and "run_id" not in chain[0].layout.fixed:
                    raise RlgroupError(_question(fall, rows, pieces, prints))
    return found


def count_falls(logs: list[Log]) -> int:
    """The most times that the steps of one log are seen to go back."""
    steps = defaultdict[tuple[object, ...], list[int]](list)
    for log in logs:
        for count in log.step_counts():
            if count.step is not None:
                steps[log.path, *count.key[:2]].append(count.step)
    return max((sum(b < a for a, b in pairwise(own)) for own in steps.values()), default=0)


def _may_restart(logs: list[Log]) -> bool:
    layout = logs[0].layout
    follows_steps = {Quirk.CROSSES_STEPS, Quirk.LOGS_EVENTS}.isdisjoint(
        FORMATS[layout.format].quirks
    )
    steps = {step for log in logs for step in log.steps()} - {None}
    return follows_steps and not layout.updates and len(steps) > 1


def _goes_back(logs: list[Log]) -> bool:
    """Whether a piece of the latest launch begins before the end of the piece before it."""
    reached: dict[tuple[str | None, str | None], int] = {}
    for count in (count for log in logs for count in log.step_counts() if not count.launch):
        if count.step is not None:
            if count.step < reached.get(count.key[:2], count.step):
                return True
            reached[count.key[:2]] = count.step
    return False


def _is_held_out(logs: list[Log]) -> bool:
    return all(count.split == "validation" for log in logs for count in log.step_counts())


def _chains(logs: list[Log], modified: dict[str, float], prints: Fingerprints) -> list[list[Log]]:
    """Each log after the files that it was rotated to. The longest come first, evaluations last."""

    def age(log: Log) -> tuple[object, ...]:
        first = min((step for step in log.steps() if step is not None), default=0)
        return log.path == _live_path(log), modified[log.path], first

    by_path = defaultdict[str, list[Log]](list)
    for log in sorted((log for log in logs if log.present and log.path in modified), key=age):
        by_path[_live_path(log)].append(log)
    chains = []
    for chain in by_path.values():
        # Where files overlap, the steps go back for that reason.
        chains += [[log] for log in chain] if _overlap(chain, prints) else [chain]
    return sorted(chains, key=lambda chain: (_is_held_out(chain), -_size(chain)))


def _live_path(log: Log) -> str:
    ending = LOG_NAME.search(log.path)
    return log.path[: ending.start("after")] if ending and ending["rotation"] else log.path


def _size(logs: list[Log]) -> int:
    return sum(count.rows for log in logs for count in log.step_counts())


def _overlap(logs: list[Log], prints: Fingerprints) -> bool:
    holders = defaultdict[StepKey, list[Log]](list)
    for log in logs:
        for key in {count.key for count in log.step_counts()}:
            if any(shared_rows(log, other, key, prints) for other in holders[key]):
                return True
            holders[key].append(log)
    return False


def _current_rows(pieces: list[_Piece], prints: Fingerprints) -> pl.DataFrame:
    """The rows of the latest launch that have a step, in order, each with its `piece`."""
    frames = []
    for n, (_, rows, own_run) in enumerate(pieces):
        frame = prints.of_part(rows, own_run)
        if earlier := [count.key for count in rows.steps if count.launch]:
            keys = pl.DataFrame(earlier, frame[_KEY].schema, orient="row")
            frame = frame.join(keys, _KEY, "anti", nulls_equal=True, maintain_order="left")
        frames.append(frame.select(*_KEY, "row", "prompt", in_part="place", piece=pl.lit(n)))
    return pl.concat(frames).drop_nulls("step").with_row_index("place")


def _fields(
    rows: pl.DataFrame, pieces: list[_Piece], prints: Fingerprints, places: list[int]
) -> list[Record]:
    found = rows[places].select("piece", "in_part").iter_rows()
    return [prints.fields(pieces[piece].rows, place) for piece, place in found]


def _question(fall: Fall, rows: pl.DataFrame, pieces: list[_Piece], prints: Fingerprints) -> str:
    piece = pieces[rows["piece"][fall.after.first]]
    line = prints.line(piece.rows, rows["in_part"][fall.after.first])
    apart = "put the rows from that line on into another folder"
    if fall.field:
        apart = f"give {column_flags({'run_id': fall.field})}"
    return (
        f"{piece.log.path}, line {line}: the steps go back from {fall.before.step} to "
        f"{fall.after.step}. If another launch begins there, {apart}; if these are workers of one "
        f"launch, give {column_flags({'run_id': 'text:NAME'})}."
    )


def _mark(
    fall: Fall,
    run_id: str | None,
    rows: pl.DataFrame,
    pieces: list[_Piece],
    peers: list[Log],
    prints: Fingerprints,
) -> bool:
    """Set apart what the run held, from the step to which it went back."""
    begins = rows["piece"][fall.after.first]
    if rows["piece"][fall.before.last] == begins:
        return False  # its steps go back too often for these to be launches
    is_later = pl.col("piece") >= begins
    # A resumed trainer may first evaluate its checkpoint again.
    resumed = rows.slice(fall.before.last + 1, fall.after.first - fall.before.last - 1)
    resumed = resumed.filter(pl.col("step") < fall.after.step)
    again = {(piece, tuple(key)) for piece, *key in resumed.select("piece", *_KEY).iter_rows()}
    launch = 1 + max(count.launch for log in peers for count in log.step_counts())
    for n, piece in enumerate(pieces[:begins]):
        for count in (c for c in piece.rows.steps if c.run_id == run_id and not c.launch):
            is_redone = any(later > n and key == count.key for later, key in again)
            if is_redone or (count.step is not None and count.step >= fall.after.step):
                count.launch = launch
    # Copies of these rows go with them, and so does what was trimmed from these files.
    old, new = set(rows.filter(~is_later)["row"]), set(rows.filter(is_later)["row"])
    chain = {piece.log for piece in pieces}
    paths = {log.path for log in chain}
    for log in (log for log in peers if log not in chain):
        for count, own in rows_by_count(log, prints):
            if count.launch or count.run_id != run_id or (count.step or 0) < fall.after.step:
                continue
            if not own & new and (own & old or log.path in paths):
                count.launch = launch
    return True


def rows_by_count(log: Log, prints: Fingerprints) -> Iterator[tuple[StepCount, set[int]]]:
    """Each of a log's step counts, with the fingerprints of its rows."""
    done = Counter[StepKey]()
    for count in log.step_counts():
        yield count, set(prints.step(log, count.key)["row"].slice(done[count.key], count.rows))
        done[count.key] += count.rows
