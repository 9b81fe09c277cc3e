"""Compare the files that were found with the logs that the store holds at the same paths."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePath

from msgspec.structs import replace

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.base import Layout
from rlgroup_frames._formats.guessing.guesses import Ambiguous, Question
from rlgroup_frames._formats.places import make_run_key
from rlgroup_frames._formats.summaries import read_summary
from rlgroup_frames._formats.trackers import strip_counter
from rlgroup_frames._ingest.detect import detect
from rlgroup_frames._ingest.find import LOG_NAME
from rlgroup_frames._io.files import File, hash_range, to_location
from rlgroup_frames._io.records import Damaged, Unreadable
from rlgroup_frames._io.urls import is_url
from rlgroup_frames._settings import PARSING, Settings
from rlgroup_frames._store.manifest import Chunk, Log, Manifest, PassedOver
from rlgroup_frames._version import __version__
from rlgroup_frames._workers import cores
from rlgroup_frames.schema._summary import Summary


@dataclass
class Survey:
    # Stored logs that are still at their path, perhaps grown.
    kept: list[Log] = field(default_factory=list)
    # Files that are new at their path. They may yet turn out to be stored logs that have moved.
    fresh: list[Log] = field(default_factory=list)
    # Stored logs that are no longer at their path, or that this audit was not given.
    absent: list[Log] = field(default_factory=list)
    # The logs that are not yet parsed to their end, with each file's size.
    unparsed: dict[Log, int] = field(default_factory=dict)
    # For each kept log whose file changed: its entry before this audit.
    before: dict[Log, Log] = field(default_factory=dict)
    passed_over: dict[str, PassedOver] = field(default_factory=dict)
    # Suggested flags that may make the first skipped file readable.
    flags: str = ""

    @property
    def logs(self) -> list[Log]:
        return [*self.absent, *self.kept, *self.fresh]


@dataclass
class _Summaries:
    """The trainers' summaries, which can appear or grow while a log stays the same."""

    stored: dict[str, Summary]
    read: dict[tuple[str, str], Summary | None] = field(default_factory=dict)

    def apply_to(self, log: Log) -> Layout:
        source, root = FORMATS[log.layout.format], log.run.root
        if not (name := source.summary_file):
            return log.layout
        if (root, name) not in self.read:
            known = self.stored.get(root)
            self.read[root, name] = read_summary(root, name, known) or known
        summary = self.read[root, name]
        return source.with_summary(log.layout, summary) if summary else log.layout


def compare_with_store(
    found: dict[File, bool], stored: Manifest, settings: Settings, damaged: list[Log]
) -> Survey:
    """`found` maps each file to whether the user named it. `damaged` logs are parsed again."""
    parsed_with = json.dumps(
        [__version__, *(getattr(settings, n) for n in PARSING)], sort_keys=True
    )
    result, continued = Survey(), set[Log]()
    at_path = {log.path: log for log in sorted(stored.logs, key=lambda log: log.present)}
    summaries = _Summaries(stored.summaries)
    inodes = {file.inode for file in found}
    side_files = _list_remote_side_files(stored, parsed_with)
    for file, named in found.items():
        known, skipped = at_path.get(file.path), stored.passed_over.get(file.path)
        if known and known.inode != file.inode and known.inode in inodes:
            known = None  # the stored file was moved, and this is a different one
        usable = known is not None and known.parsed_with == parsed_with and known not in damaged
        is_current = known and usable and summaries.apply_to(known) == known.layout
        if known and is_current and file.stamp and known.stamp == file.stamp:
            result.kept.append(replace(known, present=True))
            continued.add(known)
            continue
        if not known and not skipped and (file.path, file.stamp) in side_files:
            continue
        unchanged = skipped and (skipped.stamp, skipped.parsed_with) == (file.stamp, parsed_with)
        if skipped and unchanged and file.stamp and not named:
            result.passed_over[file.path] = skipped
            continue
        try:
            same = known is not None and starts_with(file.path, file.size, known)
            log = _detect_log(file, settings, parsed_with, named=named, known=same)
        except FileNotFoundError:
            continue
        except Ambiguous as error:
            raise Ambiguous(f"{file.path}: {error}.", error.flags) from None
        except (Unreadable, OSError) as error:
            if isinstance(error, Question):
                result.flags = result.flags or error.flags
            path = file.path.encode(errors="replace").decode()
            result.passed_over[path] = _explain_skip(file, error, known, parsed_with)
            continue
        log.layout = summaries.apply_to(log)
        if known and same:
            continued.add(known)
            log.run = log.home if known.run == known.home else known.run
            log.copy_of, result.before[log] = known.copy_of, known
            if known.chunks[-1].end == file.size:
                log.named_like = known.named_like
            if usable and known.layout == log.layout:
                finished = known.chunks[-1].end == file.size
                log.chunks = [chunk for chunk in known.chunks if finished or chunk.closed]
        (result.kept if same else result.fresh).append(log)
        if not log.chunks or log.chunks[-1].end < file.size:
            result.unparsed[log] = file.size
    result.absent = [log for log in stored.logs if log not in continued]
    return result


def _list_remote_side_files(stored: Manifest, parsed_with: str) -> set[tuple[str, str]]:
    """The URL and stamp of each curve or summary file that is known to hold no rollouts."""
    if any(log.present and log.parsed_with != parsed_with for log in stored.logs):
        return set()
    files = {(path, curves.stamp) for path, curves in stored.curves.items() if curves.file}
    files |= {(summary.path, summary.stamp) for summary in stored.summaries.values()}
    return {(path, stamp) for path, stamp in files if stamp and is_url(path)}


def starts_with(path: str, size: int, log: Log) -> bool:
    """Whether a file starts with all the bytes that were parsed as this log."""

    def same(chunk: Chunk) -> bool:
        return hash_range(path, chunk.start, chunk.end) == chunk.digest

    if not log.chunks or log.chunks[-1].end > size or not same(log.chunks[0]):
        return False
    with ThreadPoolExecutor(cores()) as pool:
        return all(pool.map(same, log.chunks[1:]))


def _detect_log(
    file: File, settings: Settings, parsed_with: str, *, named: bool, known: bool
) -> Log:
    if file.path.encode(errors="replace").decode() != file.path:
        raise Unreadable("its name is not UTF-8; rename it")
    if not named and not LOG_NAME.search(file.path):
        raise Unreadable("not named like a log")
    try:
        layout, root = detect(PurePath(file.path), settings, named=named)
    except Unreadable as error:
        # A stored log cannot be read under the new --format or --column.
        if known and (settings.format or settings.columns):
            raise RlgroupError(f"{file.path}: {error}.") from None
        raise
    home = make_run_key(to_location(root), layout.format, strip_counter(layout.name), layout.split)
    return Log(file.path, home, home, layout, parsed_with, file.stamp, file.inode)


def _explain_skip(file: File, error: Exception, known: Log | None, parsed_with: str) -> PassedOver:
    if not isinstance(error, OSError):
        return PassedOver(str(error), isinstance(error, Damaged), file.stamp, parsed_with)
    if known:
        raise RlgroupError(f"{file.path} cannot be opened: {error.strerror}.") from None
    return PassedOver(f"cannot be opened: {error.strerror}", damaged=True)
