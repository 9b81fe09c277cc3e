"""The base class of all log formats, and the rows that they produce."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from rlgroup_frames._formats.places import Place, locate
from rlgroup_frames._formats.trackers import strip_tracker_folders
from rlgroup_frames._formats.values import to_number
from rlgroup_frames._io.containers import Container
from rlgroup_frames._io.json_lines import Cursor
from rlgroup_frames._io.records import Record, Skip
from rlgroup_frames.schema._quirks import Quirk
from rlgroup_frames.schema._summary import Evaluation, Summary

if TYPE_CHECKING:
    import polars as pl

# Set as a row's `prompt_key` if its text does not identify the problem. The row then gets no key.
UNKNOWN_PROMPT = ""
# The text columns, which `no_text` leaves empty.
TEXTS = ("prompt", "response", "reference")


class Row(msgspec.Struct, gc=False, kw_only=True):
    """A row of `rollouts`. The store fills in the keys, the source and a missing id."""

    run_id: str | None = None
    split: str | None = None
    step: int | None = None
    group_id: str | None = None
    rollout_id: str | None = None
    task_id: str | None = None
    prompt_key: str | None = None
    prompt: str | None = None
    response: str | None = None
    reward: float | None = None
    logged_advantage: float | None = None
    status: str | None = None
    finish_reason: str | None = None
    source_file: str | None = None
    source_line: int | None = None
    logged_group_id: str | None = None
    data_source: str | None = None
    reference: str | None = None
    reference_key: str | None = None
    reference_is_json: bool | None = None
    response_key: str | None = None
    response_chars: int | None = None
    prompt_tokens: int | None = None
    response_tokens: int | None = None
    turn: int | None = None
    n_turns: int | None = None
    policy_version: int | None = None
    logprob_error: float | None = None
    logprob_shift: float | None = None
    prompt_loss_tokens: int | None = None
    foreign_loss_tokens: int | None = None
    failure: str | None = None
    logged_split: str | None = None
    masked: bool | None = None
    double_start: bool | None = None
    prediction_found: bool | None = None
    components: Any = None
    extra: Any = None
    earlier_turns: str | None = None
    message_spans: Any = None
    # Its `TokenLists`, which are stored beside the rows.
    token_lists: Any = None


class Event(Row, gc=False, kw_only=True):
    """One event of a rollout. Its other events may be in any line or file of the run."""

    # "rollout" (its description), "call", "reward" or "other".
    kind: str = "other"
    attempt_id: str | None = None
    timestamp: float | None = None
    # Whether it comes from an archive line, which holds the whole attempt.
    archived: bool = False
    input_key: str | None = None
    http_status: int | None = None
    reported_tokens: int | None = None
    key_problem: str | None = None
    # The key that the dedup of Agent Lightning 1.0.1 gave a call with invalid token IDs.
    faulty_key: str | None = None
    # The previous call's key, and the first token at which this prompt fails to extend that call.
    previous_key: str | None = None
    prefix_break: int | None = None


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """Everything besides its bytes that decides how a file is parsed."""

    format: str
    container: Container
    # Maps our column names to the log's fields.
    fields: dict[str, str] = {}
    split: str | None = None
    step: int | None = None
    # The file's path below its run's folder.
    name: str = ""
    # Whether the records sit inside a wrapping object.
    wrapped: bool = False
    # Whether `finish` must see every row of the file.
    whole: bool = False
    no_text: bool = False
    all_tokens: bool = False
    # Whether the trainer's log-probabilities come in another file, so that all tokens must be kept.
    awaits_tokens: bool = False
    # The fields that were guessed for a column of another name. They are shown to the user.
    guessed: dict[str, str] = {}
    # Fields that must not be read as the column that their name suggests.
    plain: list[str] = []
    # The field with the reference, if the format itself finds none. It also stays in `extra`.
    reference: str | None = None
    # The trainer's estimator, where the format alone does not say.
    estimator: str | None = None
    # Whether this file has the quirk `SAMPLED`, though its format does not.
    sampled: bool = False
    # For rescored rows: the quirks of their original format that still hold. Manifests store them
    # as `kept_traits`.
    kept_quirks: list[Quirk] = msgspec.field(default=[], name="kept_traits")
    # Whether its rows only add a step, advantage or mask to rollouts in the run's other files.
    updates: bool = False
    # Columns that the user set to one value for the whole file.
    fixed: dict[str, str] = {}
    # The columns that were taken from the file's path. They are shown to the user.
    from_path: list[str] = []
    # How many assistant messages are few-shot examples in the prompt. -1 means all but the last.
    examples: int = 0
    # Whether a table's rollouts have responses. A line without one may then be a summary.
    answered: bool = False
    # Evaluations whose rollouts are in this file unmarked, according to the trainer's summary.
    evaluations: list[Evaluation] = []
    # How many of its first rows repeat the end of the file before it.
    repeated_rows: int = 0
    # The file's folder, for a format that reads a record's text from files beside it.
    folder: str = ""


class Format:
    """A parser for one chunk of one file."""

    name: ClassVar[str]
    # The trainer's default estimator. If several replay equally well, this trainer's is preferred.
    estimator: ClassVar[str | None] = None
    # Folders between a run's own folder and its files, as a regular expression.
    folders: ClassVar[str | None] = None
    quirks: ClassVar[tuple[Quirk, ...]] = ()
    # Whether users choose its file names, so that one folder may hold several runs.
    is_named_freely: ClassVar[bool] = False
    # The name of the trainer's own summary of the run.
    summary_file: ClassVar[str | None] = None
    # Notes on what the log cannot show. The key says when a note applies. It is either what the
    # groups were formed by, such as "prompt" or "logged id", or one of these:
    #   "unknown prompts": some rows have no prompt key.
    #   "shared texts": one prompt text has several references.
    #   "spaced steps": only every nth step is logged. `{}` in the note stands for n.
    #   "uneven batches": training groups differ in size or have turns, and log no advantages.
    caveats: ClassVar[Mapping[str, str]] = {}
    # The fast path for a JSON line. Lines that it cannot decode arrive as plain dictionaries.
    decoder: ClassVar[msgspec.json.Decoder[Any]] = msgspec.json.Decoder(dict)

    def __init__(self, layout: Layout, cursor: Cursor, before: Callable[[int], bytes]) -> None:
        """`before(n)` gives the n bytes that precede the chunk."""
        self.layout, self.cursor, self.before = layout, cursor, before

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        """Whether the record is of this format."""
        raise NotImplementedError

    @classmethod
    def is_update(cls, record: Record) -> bool:
        """Whether the record only adds data, such as an advantage, to a rollout in another file."""
        return False

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        """The reason to skip a file that only repeats or describes this format's rollouts.

        Every format is asked about every file that the user did not name.
        """
        return None

    @classmethod
    def place(cls, path: PurePath) -> Place:
        """The run's folder, the split and the step that a file's path gives."""
        return locate(strip_tracker_folders(path), cls.folders)

    @classmethod
    def needs_sample(cls, record: Record) -> bool:
        """Whether `lay_out` must see more than this first record."""
        return False

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        """Adjust the layout to a file's name and first records."""
        return layout

    @classmethod
    def with_summary(cls, layout: Layout, summary: Summary) -> Layout:
        """Adjust the layout to the `summary_file`. If that changes it, the log is parsed again."""
        return layout

    def parse(self, record: Any) -> Sequence[Row] | Skip:
        """The record's rows. Raises BadRecord if it cannot be read."""
        raise NotImplementedError

    def parse_columns(self, table: "pl.DataFrame") -> "pl.DataFrame | None":
        """A fast path that parses a whole table of numbers and text, with the result of `parse`.

        `components` and `extra` are JSON, and under `no_text` the texts in `extra` are hashed. It
        returns None if the table must be parsed row by row.
        """
        return None

    def finish(self) -> None:
        """Complete the rows of a `whole` file."""

    def reward(self, value: Any, field: str) -> float | None:
        """The value as a reward. None if the user has mapped another field to `reward`."""
        return None if "reward" in self.layout.fields else to_number(value, field)
