"""Sort the rows that a store's manifest lists into runs."""

from collections import Counter
from collections.abc import Iterator

from rlgroup_frames._engine.partitions import StoredRun, list_reject_ranges, make_range
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.base import Layout
from rlgroup_frames._formats.places import name_runs
from rlgroup_frames._ingest.file_names import assign_runs
from rlgroup_frames._store.manifest import Chunk, Log, Manifest, PartRows, launch_suffix
from rlgroup_frames.schema._made_up_ids import number_namesake
from rlgroup_frames.schema._quirks import Quirk


def list_runs(manifest: Manifest) -> list[StoredRun]:
    logs = manifest.counted()
    run_of = assign_runs(logs)
    names = name_runs(run_of.values())
    runs: dict[str, StoredRun] = {}
    batches: dict[tuple[str, str | None], str] = {}
    namesakes = Counter[tuple[str, str, int | None]]()
    order = 0
    for log in logs:
        own, id_name = names[run_of[log]], log.layout.name
        batch = "".join(chunk.batch for chunk in log.chunks)
        repeat = bool(batch) and batches.get((own, log.layout.split)) == batch
        batches[own, log.layout.split] = batch
        counts = (count for count in log.step_counts() if not count.copied)
        keys = {(own + launch_suffix(count.launch), id_name, count.step) for count in counts}
        if earlier := max((namesakes[key] for key in keys), default=0):
            id_name = number_namesake(id_name, earlier + 1)
        namesakes.update(keys)
        rejects = list_reject_ranges(log)
        for chunk, rows, launch in _list_counted_rows(log):
            order += 1
            place = make_range(order, rows, "events" if "events" in rows.tables else "rows", log)
            place = place._replace(stored_run=chunk.run_id, run=own, id_name=id_name, launch=launch)
            seal = manifest.seals.get(place.file)
            for count in rows.steps:
                name, step = (count.run_id or own) + launch, (count.split, count.step)
                run = runs.setdefault(name, StoredRun(name, log.layout.format))
                if log.layout.updates:
                    run.updates[step].append(place)
                    run.informative.update([step] if count.nonzero_advantages else [])
                    continue
                if not run.logs:
                    _take_layout(run, log.layout)
                run.logs[log] = None
                run.rejects[log.path] = rejects
                if not launch:
                    run.summary = run.summary or manifest.summaries.get(log.run.root)
                if repeat:
                    run.repeated[step] += count.rows
                    continue
                run.ranges[step].append(place)
                run.rows[step] += count.rows
                run.sizes[step] += seal.size * count.rows // place.part_length if seal else 0
                run.chars += count.chars
                run.components.update(chunk.components)
                if count.nonzero_advantages:
                    run.informative.add(step)
    return sorted((run for run in runs.values() if run.rows), key=lambda run: run.name)


def _list_counted_rows(log: Log) -> Iterator[tuple[Chunk, PartRows, str]]:
    """A log's rows without copies, split at restarts. Each comes with its run name's suffix."""
    for chunk in log.chunks:
        for rows in chunk.parts:
            counts = [count for count in rows.steps if not count.copied]
            for launch in sorted({count.launch for count in counts}):
                steps = [count for count in counts if count.launch == launch]
                yield chunk, PartRows(rows.part, rows.tables, steps), launch_suffix(launch)


def _take_layout(run: StoredRun, layout: Layout) -> None:
    """Give a run the format properties and default estimator of its first log of rollouts."""
    source = FORMATS[run.format]
    run.quirks = (*source.quirks, *layout.kept_quirks, *([Quirk.SAMPLED] if layout.sampled else []))
    run.estimator = layout.estimator or source.estimator
