"""Measures of a conversation's structure and text that are computed on the sample only."""

import polars as pl

from rlgroup_frames._measures.base import Kind, measure

_WORDS, _PROMPT, _CALLS = pl.col("words"), pl.col("prompt"), pl.col("n_calls").fill_null(0)
_REFERENCE = pl.col("reference").str.strip_chars()
# Short responses are often equal by chance.
IS_LONG, _LONG_ONES = pl.col("response_chars") > 80, "responses over 80 characters"
_ENDING, _OPENING = _WORDS.str.tail(100), _WORDS.str.head(100)
# A digit that no text uses, which stands in for the reference.
_STAND_IN = "\N{MATHEMATICAL MONOSPACE DIGIT SEVEN}"
_IN_THE_LOOP = "Read one such conversation beside the code that builds it, turn by turn."


def _declare(name: str, kind: Kind, says: str, value: pl.Expr, **options: object) -> None:
    measure(name, kind, says, is_slow=True, **options)(lambda: value)


def ends_on_reference() -> pl.Expr:
    """Whether the reference appears near the response's end: a rough test for a right answer."""
    # Replacing the reference lets one pattern serve all rows. One for each would take seconds.
    parts = _WORDS.str.tail(300).str.to_lowercase().str.split(_REFERENCE.str.to_lowercase())
    alone = rf"(?:^|[^\w.]){_STAND_IN}(?:$|[^\w.]|\.\D|\.$)"
    is_usable = _REFERENCE.str.len_chars().is_between(1, 60)
    return pl.when(is_usable).then(parts.list.join(_STAND_IN).str.contains(alone))


def _keep_if_has(text: pl.Expr, parts: list[str]) -> pl.Expr:
    """The text, or "" if it has none of the parts. This lets most texts skip a slower pattern."""
    lacks = ~text.str.contains_any(parts, ascii_case_insensitive=True)
    return pl.when(lacks).then(pl.lit("")).otherwise(text)


def _has_reference(text: pl.Expr) -> pl.Expr:
    # A short reference turns up by chance.
    is_usable = _REFERENCE.str.len_chars().is_between(3, 200)
    return pl.when(is_usable).then(text.str.contains(_REFERENCE, literal=True))


_declare(
    "reference in the prompt",
    "shape",
    "the reference answer appears in the prompt",
    _has_reference(_PROMPT),
    advice="See whether the prompt gives the answer away.",
    quote=_PROMPT.str.tail(140),
    sources=("leak",),
    is_odd=True,
)
_declare(
    "reference in a reply",
    "shape",
    "the reference answer appears in a tool's reply",
    _has_reference(pl.col("replies")),
    advice="See whether a tool gives the answer away.",
    sources=("leak",),
)
_declare(
    "prompt length",
    "shape",
    "the prompt's length in characters",
    pl.col("prompt_chars"),
    is_mean=True,
    sources=("prompt",),
)
_declare(
    "empty prompt",
    "defect",
    "the prompt is empty",
    _PROMPT.str.strip_chars() == "",
    sources=("prompt",),
)
_declare(
    "empty response",
    "defect",
    "the response is empty",
    (_WORDS.str.strip_chars() == "") & (_CALLS == 0),
    advice="See whether the sampler failed, or the policy has learned to say nothing.",
    sources=("length",),
)
# A byte-level tokenizer writes Ġ and Ċ for a space and a newline, and SentencePiece ▁.
_BROKEN = [*"\ufffdĠĊ▁", *map(chr, range(9))]
_declare(
    "broken characters",
    "defect",
    "the response has broken characters or raw tokenizer symbols",
    _keep_if_has(_WORDS, _BROKEN)
    .str.replace_all(r"<[|｜][^<>]*[|｜]>", "")
    .str.contains_any(_BROKEN),
    advice="Check how tokens are decoded, and that sampler and trainer share a tokenizer.",
    quote=_WORDS.str.extract("(.{0,40}[\ufffd\x00-\x08ĠĊ▁].{0,40})"),
)
_declare(
    "copies the prompt",
    "mishap",
    "the response copies the prompt",
    pl.when(_PROMPT.str.len_chars() > 80).then(
        _WORDS.str.contains(_PROMPT.str.slice(_PROMPT.str.len_chars() // 2, 40), literal=True)
        & _WORDS.str.contains(_PROMPT.str.slice(-70, 60), literal=True)
    ),
    quote=_OPENING,
)
_SPEAKERS = ["user", "human", "system", "assistant"]
_SPEAKER = rf"(?im)(?:^|\|>)(?:{'|'.join(_SPEAKERS)})(?::|$)"
_declare(
    "invents a turn",
    "mishap",
    "the response starts another speaker's turn",
    _keep_if_has(_WORDS, _SPEAKERS).str.contains(_SPEAKER) & (_CALLS == 0),
    advice="Check the chat template and the sampler's stop tokens.",
    quote=_WORDS.str.extract(f"({_SPEAKER}(?s:.){{0,80}})"),
)
_declare(
    "ends in mid-sentence",
    "shape",
    "the response ends in mid-sentence",
    _WORDS.str.tail(4).str.contains(r"[\p{L},]\s*$"),
    quote=_ENDING,
    sources=("length",),
)
_declare(
    "copy of a sibling",
    "mishap",
    "the response is an exact copy of a sibling's",
    pl.when(IS_LONG).then(pl.len().over("group", "response_key") > 1),
    among=_LONG_ONES,
    advice="Check the sampler's seeds, temperature and cache.",
    quote=_OPENING,
    sources=("copy",),
)
_declare(
    "copy from another group",
    "mishap",
    "the same response also appears in another group",
    pl.when(IS_LONG).then(pl.col("groups_with_response") > 1),
    among=_LONG_ONES,
    advice="See whether responses are cached or replayed, or the policy has one stock response.",
    quote=_OPENING,
    sources=("copy",),
)
_declare(
    "any answer is accepted",
    "defect",
    "siblings get the full score for three or more different numbers",
    pl.when(pl.col("answer_key").count().over("group") >= 3).then(
        pl.col("answer_key").filter("is_accepted").n_unique().over("group") >= 3
    ),
    advice="Run the grader on a wrong answer to such a prompt. It may fail to read the reference.",
    quote=pl.col("reference"),
    sources=("reward", "grade"),
)
_declare(
    "drawn twice",
    "mishap",
    "the task is sampled twice in one step",
    pl.when(~pl.col("is_validation"), pl.col("step").is_not_null()).then("is_drawn_twice"),
    advice="Check how the data is divided among workers, and whether it holds duplicates.",
    sources=("mix",),
)
_declare(
    "duplicate prompt",
    "mishap",
    "the same prompt and reference also appear under another task id",
    pl.col("is_under_two_ids"),
    advice="Look for duplicates in the data. They may still differ in images or other inputs.",
    quote=_PROMPT.str.tail(140),
    sources=("duplicates",),
)
_declare(
    "different prompts",
    "mishap",
    "siblings have different prompts",
    pl.when(pl.col("prompt_key").count().over("group") > 1).then(
        pl.col("prompt_key").drop_nulls().n_unique().over("group") > 1
    ),
    advice="Unless only a date or an id differs, check that siblings get the same task and seed.",
    quote=_PROMPT.str.tail(140),
    sources=("siblings' prompts",),
)
_LINES = _PROMPT.str.split("\n").list.filter(pl.element().str.len_chars() >= 40)
_declare(
    "repeated line",
    "mishap",
    "the prompt has a long line repeated",
    _LINES.list.n_unique() < _LINES.list.len(),
    advice="Unless the template repeats it, see whether code appends to a shared prompt.",
    quote=_LINES.list.eval(pl.element().filter(pl.element().is_duplicated())).list.first(),
    sources=("prompt",),
)
_declare(
    "same reply",
    "mishap",
    "the policy gets the same reply three times or more",
    pl.col("most_same_replies") >= 3,
    advice="See whether that reply tells the policy what to do next.",
    quote=pl.col("replies").str.tail(140),
    sources=("replies",),
)
_declare(
    "counts twice",
    "mishap",
    "the task has more rollouts than the others, as a duplicate would",
    pl.when("is_validation").then("counts_more"),
    among="validation rollouts",
    advice="See whether validation pads its batches with repeats, and drops other tasks.",
    sources=("mix",),
)
_declare(
    "tool calls", "shape", "the number of tool calls", _CALLS, sources=("turns",), is_mean=True
)
_declare(
    "more replies than calls",
    "rule",
    "there are more tool replies than calls, as when a call is answered twice",
    pl.when(_CALLS > 0).then(pl.col("n_tool_replies") > _CALLS),
    advice=_IN_THE_LOOP,
    quote=pl.col("roles"),
    sources=("replies",),
)
_declare(
    "unanswered call",
    "mishap",
    "a tool call gets no reply",
    pl.when(_CALLS > 0, pl.col("n_tool_replies").max() > 0).then(pl.col("n_tool_replies") < _CALLS),
    advice=_IN_THE_LOOP,
    quote=pl.col("roles"),
    sources=("replies",),
)
_declare(
    "repeated message",
    "mishap",
    "a message appears twice in a row",
    pl.col("has_repeated_message"),
    advice=_IN_THE_LOOP,
    sources=("replies",),
)
_declare(
    "empty reply",
    "shape",
    "a tool's reply is empty",
    pl.col("empty_replies") > 0,
    sources=("empty reply",),
)
_declare(
    "empty replies",
    "mishap",
    "most of the tools' replies are empty",
    pl.col("empty_replies") > 0.5,
    sources=("empty reply",),
    advice="Run one of these calls yourself, and see whether the tool swallows an error.",
    quote=pl.col("arguments").str.head(100),
)
_CUT = r"(?i)[(\[<.…] ?(?:(?:output|response|result|content) (?:was |is )?)?truncated\b"
_declare(
    "cut reply",
    "mishap",
    "a tool's reply is marked as truncated",
    pl.col("replies").str.contains(_CUT),
    advice="See whether the part that was cut held what the policy needed. If so, raise the limit.",
    quote=pl.col("replies").str.extract(f"((?s:.){{0,60}}(?:{_CUT})(?s:.){{0,40}})"),
    sources=("reply length",),
)
_declare(
    "empty turn",
    "mishap",
    "one of the policy's turns is empty",
    pl.col("has_empty_turn"),
    advice=_IN_THE_LOOP,
)
_declare(
    "ends on a reply",
    "shape",
    "the episode ends on the environment's message",
    ~pl.col("roles").str.ends_with("assistant"),
    sources=("replies",),
)
_declare(
    "longest reply",
    "shape",
    "the length of the longest tool reply",
    pl.col("longest_reply"),
    is_mean=True,
    sources=("reply length",),
)
