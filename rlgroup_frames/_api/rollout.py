"""One rollout as Python objects, for the user's own behaviors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from rlgroup_frames._formats.messages import POLICY, decode_spans
from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._tables.texts import add_own_words
from rlgroup_frames._tables.tools import add_results
from rlgroup_frames._transforms.frames import IDENTITY


@dataclass(frozen=True)
class Message:
    """One message of a `Rollout`.

    Attributes:
        role: `assistant` for the policy. Otherwise `system`, `user`, `tool` or the logged role.
        text: The message's text.
        in_prompt: Whether the message is part of the prompt, as a few-shot example is.
    """

    role: str
    text: str
    in_prompt: bool


@dataclass(frozen=True)
class ToolCall:
    """One tool call that the policy made in a `Rollout`.

    Attributes:
        tool: The tool's name. For a fenced code block, its language.
        arguments: The parsed arguments. Empty if they are not a JSON object.
        text: The arguments as text, or the code.
        result: The tool's output, or None.
        is_error: Whether the output is an error. None if there is no output.
    """

    tool: str | None
    arguments: Mapping[str, Any]
    text: str
    result: str | None
    is_error: bool | None


@dataclass(frozen=True)
class Rollout:
    """One rollout, as passed to a function in `behaviors`.

    The function returns a bool, a number, a quote (a string or `re.Match`), or None.

    Attributes:
        prompt: The prompt, or "" if it is not logged.
        policy_text: What the policy wrote in all its turns, without tool and user messages. It is
            None if the run has no responses at all, so that a search fails instead of counting 0.
        messages: The whole conversation, including the prompt's messages.
        calls: The policy's tool calls.
        fields: The reward components, and every logged field that is not a column of `rollouts`.
        reward: The total reward.
        reference: The reference answer.
        data_source: The dataset or environment.

    >>> import rlgroup_frames as rf
    >>> rollouts = pl.DataFrame({"response": ["Done!", "Not yet"], "reward": 0})
    >>> run = rf.read(rollouts, behaviors={"shouts": lambda rollout: "!" in rollout.policy_text})
    >>> run.marks.filter(name="shouts").collect()["value"].to_list()
    [1.0, 0.0]
    """

    prompt: str
    policy_text: str
    messages: tuple[Message, ...]
    calls: tuple[ToolCall, ...]
    fields: Mapping[str, Any]
    reward: float | None
    reference: str | None
    data_source: str | None


def make_rollouts(rows: pl.DataFrame, calls: pl.LazyFrame, *, has_text: bool) -> Iterator[Rollout]:
    """Yield a `Rollout` for each row of `rollouts`. `calls` are stored rows of `tool_calls`."""
    ours = calls.join(rows.lazy(), IDENTITY, "semi", nulls_equal=True, maintain_order="left")
    answered = add_results(ours, rows.lazy()).collect()
    made = answered[*IDENTITY, "tool", "arguments", "result", "is_error"].rows_by_key(IDENTITY)
    rows = add_own_words(rows).with_columns(pl.col("words").fill_null("") if has_text else "words")
    for row in rows.iter_rows(named=True):
        own = made.get(tuple(row[name] for name in IDENTITY), [])
        extra, components = (parse_object(row[n] or "{}") or {} for n in ("extra", "components"))
        yield Rollout(
            prompt=row["prompt"] or "",
            policy_text=row["words"],
            messages=tuple(_list_messages(row)),
            calls=tuple(
                ToolCall(tool, parse_object(text or "") or {}, text or "", result, is_error)
                for tool, text, result, is_error in own
            ),
            fields=extra | components,
            reward=row["reward"],
            reference=row["reference"],
            data_source=row["data_source"],
        )


def _list_messages(row: dict[str, Any]) -> Iterator[Message]:
    if row["message_spans"]:
        for span in decode_spans(row["message_spans"]):
            text = (row[span.column] or "")[span.start : span.start + span.length]
            yield Message(span.role or POLICY, text, span.column == "prompt")
        return
    if row["prompt"]:
        yield Message("user", row["prompt"], True)
    if row["response"] is not None:
        yield Message(POLICY, row["response"], False)
