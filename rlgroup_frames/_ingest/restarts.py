"""Find restarts inside one log, or across the files that it was rotated to.

`falls.py` judges each place where the steps go back. `launches.py` handles overwritten files.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._ingest.falls import Fall, find_falls
from rlgroup_frames._ingest.find import strip_rotation
from rlgroup_frames._ingest.fingerprints import STEP_FALLS, STEP_KEY, Fingerprints
from rlgroup_frames._ingest.overlaps import are_shards, find_shared_rows, split_rows
from rlgroup_frames._io.records import Record
from rlgroup_frames._store.manifest import Log, PartRows, StepCount, StepKey, find_last_launch
from rlgroup_frames._words import format_column_flags
from rlgroup_frames.schema._quirks import Quirk

# More falls than this, and than the log has steps, cannot be restarts.
_FEW_FALLS = 16
_IS_TRAINING = pl.col("split").ne_missing("validation")


class _Piece(NamedTuple):
    """Consecutive rows of one log in one part."""

    log: Log
    rows: PartRows
    own_run: str


def cut_at_falls(log: Log, prints: Fingerprints) -> None:
    """Split a log's `PartRows` wherever the steps go back, so that each can be marked alone."""
    if not _may_restart([log]):
        return
    for chunk in log.chunks:
        parts = []
        for rows in chunk.parts:
            if len(rows.steps) > 1 and prints.has_falls(rows):
                frame = prints.read_rows(rows, chunk.run_id)
                parts += split_rows(rows, frame, _number_passes(frame))
            else:
                parts.append(rows)
        chunk.parts = parts


def _number_passes(frame: pl.DataFrame) -> list[int]:
    """A number per row, which rises where the steps go back."""
    numbers = frame.select(STEP_FALLS.fill_null(False).cum_sum()).to_series()
    # A log whose steps go back all the time is not split, since it would need too many pieces.
    most = max(_FEW_FALLS, frame["step"].n_unique())
    return numbers.to_list() if numbers[-1] <= most else [0] * len(frame)


def mark_restarts(
    logs: list[Log], changed: Collection[Log], modified: dict[str, float], prints: Fingerprints
) -> bool:
    """Give a launch number to the rows that a restart replaced. True if there are any."""
    found = False
    for chain in _list_rotation_chains(logs, modified, prints):
        if not any(log in changed for log in chain) or not _may_restart(chain):
            continue
        if not _has_falls(chain):
            continue
        # Evaluations may run in any order, so they alone do not prove a restart.
        is_validation = _is_validation(chain)
        if is_validation and not find_last_launch(logs):
            continue
        pieces = [_Piece(log, r, c.run_id) for log in chain for c in log.chunks for r in c.parts]
        pieces = [piece for piece in pieces if piece.rows.steps]
        peers = chain if is_validation else [log for log in logs if not are_shards(log, chain[0])]
        rows = _read_current_rows(pieces, prints)
        judged = rows if is_validation else rows.filter(_IS_TRAINING)
        for (run_id,), own in judged.partition_by("run_id", as_dict=True).items():
            if own["step"].is_sorted():
                continue
            for fall in find_falls(own, partial(_read_fields, rows, pieces, prints)):
                if fall.verdict != "unknown":
                    found |= _mark_replaced(fall, run_id, rows, pieces, peers, prints)
                elif not is_validation and "run_id" not in chain[0].layout.fixed:
                    raise RlgroupError(_word_question(fall, rows, pieces, prints))
    return found


def count_falls(logs: list[Log]) -> int:
    """The largest number of times that the steps go back in any one log."""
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
    steps = {step for log in logs for step in log.known_steps()}
    return follows_steps and not layout.updates and len(steps) > 1


def _has_falls(logs: list[Log]) -> bool:
    """Whether the steps of the current rows go back anywhere in these logs."""
    reached: dict[tuple[str | None, str | None], int] = {}
    for count in (count for log in logs for count in log.step_counts() if not count.launch):
        if count.step is not None:
            if count.step < reached.get(count.key[:2], count.step):
                return True
            reached[count.key[:2]] = count.step
    return False


def _is_validation(logs: list[Log]) -> bool:
    return all(count.split == "validation" for log in logs for count in log.step_counts())


def _list_rotation_chains(
    logs: list[Log], modified: dict[str, float], prints: Fingerprints
) -> list[list[Log]]:
    """Each live log, preceded by its rotated files. Long chains come first, validation last."""

    def oldest_first(log: Log) -> tuple[object, ...]:
        first = min(log.known_steps(), default=0)
        return log.path == strip_rotation(log.path), modified[log.path], first

    by_path = defaultdict[str, list[Log]](list)
    for log in sorted(
        (log for log in logs if log.present and log.path in modified), key=oldest_first
    ):
        by_path[strip_rotation(log.path)].append(log)
    chains = []
    for chain in by_path.values():
        # Files that share rows would look like a restart, so each is judged alone.
        chains += [[log] for log in chain] if _share_rows(chain, prints) else [chain]
    return sorted(
        chains, key=lambda chain: (_is_validation(chain), -sum(map(Log.count_rows, chain)))
    )


def _share_rows(logs: list[Log], prints: Fingerprints) -> bool:
    holders = defaultdict[StepKey, list[Log]](list)
    for log in logs:
        for key in log.step_keys():
            if any(find_shared_rows(log, other, key, prints) for other in holders[key]):
                return True
            holders[key].append(log)
    return False


def _read_current_rows(pieces: list[_Piece], prints: Fingerprints) -> pl.DataFrame:
    """The current rows that have a step, in order. The column `piece` is an index into `pieces`."""
    frames = []
    for n, (_, rows, own_run) in enumerate(pieces):
        frame = prints.read_rows(rows, own_run)
        if earlier := [count.key for count in rows.steps if count.launch]:
            keys = pl.DataFrame(earlier, frame[STEP_KEY].schema, orient="row")
            frame = frame.join(keys, STEP_KEY, "anti", nulls_equal=True, maintain_order="left")
        frames.append(frame.select(*STEP_KEY, "row", "prompt", in_part="place", piece=pl.lit(n)))
    return pl.concat(frames).drop_nulls("step").with_row_index("place")


def _read_fields(
    rows: pl.DataFrame, pieces: list[_Piece], prints: Fingerprints, places: list[int]
) -> list[Record]:
    found = rows[places].select("piece", "in_part").iter_rows()
    return [prints.read_fields(pieces[piece].rows, place) for piece, place in found]


def _word_question(
    fall: Fall, rows: pl.DataFrame, pieces: list[_Piece], prints: Fingerprints
) -> str:
    piece = pieces[rows["piece"][fall.after.first]]
    line = prints.read_line_number(piece.rows, rows["in_part"][fall.after.first])
    apart = "move that line and all later ones to another folder"
    if fall.field:
        apart = f"give {format_column_flags({'run_id': fall.field})}"
    return (
        f"{piece.log.path}, line {line}: the steps go back from {fall.before.step} to "
        f"{fall.after.step}. If the trainer restarted there, {apart}. If the rows come from "
        f"several workers of one run, give {format_column_flags({'run_id': 'text:NAME'})}."
    )


def _mark_replaced(
    fall: Fall,
    run_id: str | None,
    rows: pl.DataFrame,
    pieces: list[_Piece],
    peers: list[Log],
    prints: Fingerprints,
) -> bool:
    """Give a launch number to the rows before a fall, from the step that the run went back to."""
    begins = rows["piece"][fall.after.first]
    if rows["piece"][fall.before.last] == begins:
        return False  # its steps go back too often for these to be restarts
    is_later = pl.col("piece") >= begins
    # A resumed trainer may first evaluate its checkpoint again.
    resumed = rows.slice(fall.before.last + 1, fall.after.first - fall.before.last - 1)
    resumed = resumed.filter(pl.col("step") < fall.after.step)
    again = {(piece, tuple(key)) for piece, *key in resumed.select("piece", *STEP_KEY).iter_rows()}
    launch = 1 + find_last_launch(peers)
    for n, piece in enumerate(pieces[:begins]):
        for count in (c for c in piece.rows.steps if c.run_id == run_id and not c.launch):
            is_redone = any(later > n and key == count.key for later, key in again)
            if is_redone or (count.step is not None and count.step >= fall.after.step):
                count.launch = launch
    # Copies of these rows get the same launch, and so do rows that were trimmed from these files.
    old, new = set(rows.filter(~is_later)["row"]), set(rows.filter(is_later)["row"])
    chain = {piece.log for piece in pieces}
    paths = {log.path for log in chain}
    for log in (log for log in peers if log not in chain):
        for count, own in hash_rows_by_count(log, prints):
            if count.launch or count.run_id != run_id or (count.step or 0) < fall.after.step:
                continue
            if not own & new and (own & old or log.path in paths):
                count.launch = launch
    return True


def hash_rows_by_count(log: Log, prints: Fingerprints) -> Iterator[tuple[StepCount, set[int]]]:
    """Each of a log's step counts, with the fingerprints of its rows."""
    done = Counter[StepKey]()
    for count in log.step_counts():
        yield count, set(prints.step(log, count.key)["row"].slice(done[count.key], count.rows))
        done[count.key] += count.rows
