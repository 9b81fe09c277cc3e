"""Detect a file's format from its first records."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec.structs import replace

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats import FORMATS, get_format
from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.curves import is_curves
from rlgroup_frames._formats.guessing.fields import (
    COLUMNS,
    list_aliases,
    match_names,
    normalize_name,
)
from rlgroup_frames._formats.guessing.references import (
    choose_reference_field,
    is_doubtful,
    list_reference_fields,
)
from rlgroup_frames._formats.guessing.summary_lines import is_summary_file
from rlgroup_frames._formats.guessing.table import Table, has_identity
from rlgroup_frames._formats.guessing.wrappers import get_first_row, lists_siblings, unwrap
from rlgroup_frames._formats.nested import flatten, lookup
from rlgroup_frames._formats.places import Place, guess_step, strip_compression
from rlgroup_frames._formats.values import BadRecord, mask_field_name
from rlgroup_frames._ingest.overrides import refuse_wrong_types, resolve_columns, strip_list_path
from rlgroup_frames._ingest.questions import ask_for_fields
from rlgroup_frames._io import read_records
from rlgroup_frames._io.columnar import expand_batches
from rlgroup_frames._io.containers import Container, sniff
from rlgroup_frames._io.files import open_file, to_location
from rlgroup_frames._io.json_lines import Cursor
from rlgroup_frames._io.records import Bad, Damaged, Record, Records, Skip, Unreadable
from rlgroup_frames._settings import Settings
from rlgroup_frames._words import list_some
from rlgroup_frames.schema._quirks import Quirk

_TABLE_SAMPLE, _SAMPLE_BYTES = 200, 1 << 20
# How many records to read before giving up on a file, and the same for a file that is likely a log.
_MOST_RECORDS, _MOST_RECORDS_IF_LIKELY = 1000, 200_000
# How many records of no known format to keep as a sample.
_MOST_UNKNOWN = 20


def detect(path: PurePath, settings: Settings, *, named: bool) -> tuple[Layout, PurePath]:
    """A file's layout and its run's folder. A file that the user `named` is searched further."""
    for source in () if named else FORMATS.values():
        if reason := source.side_file(path):
            raise Unreadable(reason)
    with open_file(to_location(path)) as stream:
        container, cursor = sniff(stream, path), Cursor()
        stream.seek(0)
        found = read_records(stream, container, Format.decoder, cursor)
        return lay_out(path, container, found, cursor, settings, named=named)


def lay_out(
    path: PurePath,
    container: Container,
    found: Records,
    cursor: Cursor,
    settings: Settings,
    *,
    named: bool,
) -> tuple[Layout, PurePath]:
    fields, fixed = resolve_columns(settings, path)
    search = _Search(path, get_format(settings.format) if settings.format else None, fields)
    search.read(found, cursor, container, named=named)
    source, sample = search.get_result(container, named, no_text=settings.no_text)
    _refuse_unfit(source, sample, fields, path, named=named)

    def make_layout(where: Place) -> Layout:
        split = where.split or ("validation" if Quirk.EVALUATION in source.quirks else None)
        layout = Layout(
            source.name,
            container,
            fields,
            split=None if fields.get("split") == "" else split,
            step=None if fields.get("step") == "" else where.step,
            name=strip_compression(path.relative_to(where.root).as_posix()),
            wrapped=search.wrapped,
            no_text=settings.no_text,
            all_tokens=settings.all_tokens,
            fixed=fixed,
        )
        return source.lay_out(layout, sample, path)

    where = source.place(path)
    layout = make_layout(where)
    if Quirk.LOGS_EVENTS in source.quirks:
        return layout, where.root
    home_made = Quirk.HOME_MADE in source.quirks
    # Finding the reference field needs the whole sample. Otherwise one row will do, or none for the
    # format `table`, whose columns are known by their names.
    enough = [] if home_made else sample[:1]
    parsed = _parse_sample(source, layout, sample if search.references else enough)
    common = {} if home_made else _find_common_columns(parsed, layout)
    logged = {
        *layout.fields,
        *layout.guessed,
        *(map(normalize_name, sample[0]) if home_made else common),
    }
    has_step = "step" in logged or any(row.step is not None for _, row in parsed)
    may_name_it = home_made or (Quirk.STEP_IN_ANY_NAME in source.quirks and layout.step is None)
    if (
        not has_step
        and may_name_it
        and (closer := guess_step(path, where, source.folders)) != where
    ):
        where, layout = closer, make_layout(closer)
    from_path = []
    if not has_step and layout.step is not None:
        from_path.append("step")
    if home_made and layout.split and "split" not in logged:
        from_path.append("split")
    layout = replace(layout, fields=layout.fields | common, from_path=from_path)
    return _add_reference(layout, parsed) if search.references else layout, where.root


def _refuse_unfit(
    source: type[Format],
    sample: list[Record],
    fields: dict[str, str],
    path: PurePath,
    *,
    named: bool,
) -> None:
    """Refuse a table of summaries, and a file that lacks a field which the user named."""
    is_guess = Quirk.HOME_MADE in source.quirks and not named and not fields
    if is_guess and is_summary_file(sample, path):
        raise Unreadable("it holds summary statistics, and no rollouts")
    absent = [name for name in fields.values() if name and not _has_field(name, sample)]
    if absent and Quirk.LOGS_EVENTS not in source.quirks and not source.is_update(sample[0]):
        close = get_close_matches(absent[0], _list_field_names(sample), n=1)
        hint = (
            f"did you mean {close[0]!r}?"
            if close
            else f"it has {list_some(map(mask_field_name, _list_field_names(sample)), 12)}"
        )
        raise Unreadable(f"it has no field {absent[0]!r}; {hint}")
    refuse_wrong_types(fields, sample)


def _add_reference(layout: Layout, parsed: list[tuple[Record, Row]]) -> Layout:
    taken = [*layout.fields.values(), *layout.guessed.values()]
    if "reference" in layout.fields or not (found := choose_reference_field(parsed, taken)):
        return layout
    return replace(layout, reference=found, guessed=layout.guessed | {"reference": found})


def _parse_sample(
    source: type[Format], layout: Layout, sample: list[Record]
) -> list[tuple[Record, Row]]:
    """Each record that can be read, with its first row."""
    parser, pairs = source(layout, Cursor(), lambda _: b""), []
    for record in sample:
        with suppress(BadRecord, RecursionError, RlgroupError):
            if not isinstance(rows := parser.parse(type(record)(record)), Skip) and rows:
                pairs.append((record, rows[0]))
    return pairs


def _find_common_columns(parsed: list[tuple[Record, Row]], layout: Layout) -> dict[str, str]:
    """Those of `run_id`, `split` and `step` that the records have, but their format ignores."""
    return {
        name: name
        for record, row in parsed[:1]
        for name in ("run_id", "split", "step")
        if name in record and name not in layout.fields and getattr(row, name) is None
        if _can_convert(name, record[name])
    }


def _can_convert(column: str, value: Any) -> bool:
    try:
        return COLUMNS[column][0](value, column) is not None
    except BadRecord:
        return False


@dataclass
class _Search:
    """Finds the format of the first record that has one, and samples records of that format."""

    path: PurePath
    forced: type[Format] | None
    fields: dict[str, str]
    source: type[Format] | None = None
    wrapped: bool = False
    sample: list[Record] = field(default_factory=list)
    others: list[Record] = field(default_factory=list)
    first_error: str | None = None
    # The fields of the first record that may hold a reference answer.
    references: list[str] = field(default_factory=list)

    def read(self, found: Records, cursor: Cursor, container: Container, *, named: bool) -> None:
        """Read records until the sample is large enough, or too many have failed to match."""
        for n, (line, record) in enumerate(expand_batches(found)):
            self._examine(line, record)
            asks = self.source and self.sample and self.source.needs_sample(self.sample[0])
            needs_more = asks or self.fields or any(map(is_doubtful, self.references))
            wanted = _TABLE_SAMPLE if needs_more and cursor.offset < _SAMPLE_BYTES else 1
            # In a file that clearly holds rollouts, the first reward may still come late.
            is_likely_log = named or any(map(has_identity, self.others[:1]))
            waits = "json" in container.kind and is_likely_log and not self.sample
            if len(self.sample) >= wanted or n > (
                _MOST_RECORDS_IF_LIKELY if waits else _MOST_RECORDS
            ):
                break

    def _examine(self, line: int, record: Any) -> None:
        if isinstance(record, Bad):
            self.first_error = self.first_error or f"line {line}: {record.reason}"
        if not isinstance(record, dict):
            return
        inner = []
        if self.source is None:
            self.fields.update({c: strip_list_path(record, f) for c, f in self.fields.items()})
            self.source = self._match_format(record)
            # Columns of lists look like one row whose reward is a list.
            columns = all(isinstance(value, list | dict) for value in record.values())
            if self.source is None or (
                self.source is Table
                and (columns or lists_siblings(record) or not has_identity(record))
            ):
                inner = unwrap(record, lambda row: self._match_format(row) is not None)
                if whole := next(filter(None, map(self._match_format, inner)), None):
                    self.source, self.wrapped = whole, True
        elif self.wrapped:
            inner = unwrap(record, partial(fits_format, self.source, self.fields, self.path))
        if self.source is None:
            if len(self.others) < _MOST_UNKNOWN:
                self.others.append(get_first_row(record))
            return
        rows = inner[:_TABLE_SAMPLE] if self.wrapped and inner else [record]
        is_first = not self.sample
        self.sample += [
            row for row in rows if fits_format(self.source, self.fields, self.path, row)
        ]
        if is_first and self.sample:
            self.references = list_reference_fields(self.sample[0])

    def get_result(
        self, container: Container, named: bool, *, no_text: bool
    ) -> tuple[type[Format], list[Record]]:
        if self.source and self.sample:
            return self.source, self.sample
        others = self.others
        if others and named and self.forced and self.forced is not Table:
            return self.forced, others
        if others and self.forced in (None, Table):
            mapped = self.fields and (named or any(map(has_identity, others)))
            if not self.fields and not self.forced and is_curves(others):
                raise Unreadable("it holds metrics by step, and no rollouts")
            if mapped or (named and match_names(others[0], list_aliases("reward"))):
                return Table, others
            raise ask_for_fields(others, no_text=no_text)
        broken = self.first_error and not others and "json" in container.kind
        raise (Damaged if broken else Unreadable)(
            _explain_no_match(others, self.first_error, self.forced)
        )

    def _match_format(self, record: Any) -> type[Format] | None:
        sources = [self.forced] if self.forced else FORMATS.values()
        return next(
            (source for source in sources if fits_format(source, self.fields, self.path, record)),
            None,
        )


def fits_format(source: type[Format], fields: dict[str, str], path: PurePath, record: Any) -> bool:
    """Whether a record is of a format, given the user's fields."""
    if not isinstance(record, dict):
        return False
    if source is Table and fields:
        rewarded = "reward" in fields or match_names(record, list_aliases("reward"))
        mapped = fields.get("reward") or next(filter(None, fields.values()), None)
        if rewarded and (_has_field(mapped, [record]) if mapped else has_identity(record)):
            return True
    return source.matches(record, path)


def _explain_no_match(
    others: Sequence[Record], first_error: str | None, forced: type[Format] | None
) -> str:
    if not others:
        return f"no readable record ({first_error})" if first_error else "no records"
    fields = list_some(map(mask_field_name, _list_field_names(others)), 16)
    return f"not a {(forced or Table).name} log: its fields are {fields}"


def _has_field(name: str, sample: Sequence[Record]) -> bool:
    found = (lookup(record, name, msgspec.UNSET) is not msgspec.UNSET for record in sample)
    return any(found) or bool(match_names(_list_field_names(sample), [name]))


def _list_field_names(sample: Sequence[Record]) -> list[str]:
    """The fields of some records, and then those nested in the first."""
    names = [name for record in sample for name in record]
    return list(dict.fromkeys([*names, *flatten(sample[0])]))
