"""verl's `rollout_data_dir` and `validation_data_dir`, from the legacy and the V1 trainer."""

import re
from collections.abc import Container, Sequence
from pathlib import PurePath
from typing import Any, ClassVar

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import take_components
from rlgroup_frames._formats.guessing.typed_columns import build_json_columns
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.values import (
    LARGEST_INTEGER,
    BadRecord,
    to_finish_reason,
    to_id,
    to_integer,
    to_string,
)
from rlgroup_frames._io.records import Record, Skip
from rlgroup_frames.schema._quirks import Quirk

_UID = re.compile(r"((.+)_\d+)_([0-9]{1,9})")
_UUID = re.compile(r"(pad)?[0-9a-f-]{32,36}")
# Without DAPO's fields, at most this share of a validation log may have an overlong penalty.
_FEW = 0.25


class Verl(Format):
    name = "verl"
    quirks = (Quirk.HAS_USER_FIELDS,)
    is_named_freely = True
    estimator = "verl/grpo"
    caveats: ClassVar = {
        "prompt": "This verl dump has no group id, so a prompt used twice in a step is one group. "
        "If the grader returns `score`, that is logged in place of the shaped reward.",
        "shared texts": "Several problems have the same prompt text, as when they differ by an "
        "image, which verl does not log. Their groups are merged, so group statistics are wrong. "
        "Have the grader return an id as text, and name it with --group-by.",
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        ours = record.keys() & {"group_id", "advantage", "logged_advantage"}
        return record.keys() >= {"input", "output", "score", "step"} and not ours

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        validation = _is_validation(sample) and not path.parent.name.lower().startswith("rollout")
        split = layout.split or ("validation" if validation else "train")
        return replace(layout, split=split, plain=[] if _is_composite(sample) else ["uid"])

    @classmethod
    def needs_sample(cls, record: Record) -> bool:
        parts = _UID.fullmatch(str(record.get("uid")))
        return "reward" in record or bool(parts and not _UUID.fullmatch(parts[2]))

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        if "input" not in record or "output" not in record:
            raise BadRecord("not a verl row: it lacks input or output")
        pop = record.pop
        field = self._choose_reward_field(record)
        step, prompt, response = pop("step", None), pop("input"), pop("output")
        reward, reference = pop(field, None), pop("gts", None)
        # These dumps are the largest, so values of the usual types skip their converters.
        row = Row(
            step=step
            if type(step) is int and 0 <= step < LARGEST_INTEGER
            else to_integer(step, "step"),
            prompt=prompt if type(prompt) is str else to_text(prompt, "user"),
            response=response if type(response) is str else to_text(response, "assistant"),
            reward=reward if type(reward) is float else self.reward(reward, field),
            reference=reference if type(reference) is str else to_string(reference),
        )
        if not record:
            return [row]
        if "uid" in record and (uid := to_id(pop("uid"))):
            if uid.startswith("pad") and not row.prompt and not row.response:
                return Skip("padding row")
            if not self.layout.plain and (parts := _UID.fullmatch(uid)):
                row.rollout_id, row.logged_group_id, row.turn = parts[1], parts[2], int(parts[3])
            else:
                row.logged_group_id = uid
        if "pred" in record:
            row.prediction_found = _is_found(record["pred"], row.response)
        if "data_source" in record or "finish_reason" in record:
            row.data_source = to_id(pop("data_source", None))
            row.finish_reason = to_finish_reason(pop("finish_reason", None))
        row.components = take_components(record, all_numbers=True)
        row.extra = record
        return [row]

    def parse_columns(self, table: pl.DataFrame) -> pl.DataFrame | None:
        rest = {
            c.name: c.cast(pl.String) if c.dtype in (pl.Categorical, pl.Enum) else c for c in table
        }
        field = self._choose_reward_field(rest)
        usual = {"step": pl.Int64, "input": pl.String, "output": pl.String, field: pl.Float64}
        if any(n not in rest or rest[n].dtype != t for n, t in usual.items()):
            return None
        if not rest["step"].is_between(0, LARGEST_INTEGER, "left").all():
            return None
        rows = dict(
            zip(["step", "prompt", "response", "reward"], map(rest.pop, usual), strict=True)
        )
        if (references := rest.pop("gts", None)) is not None and references.count():
            if references.dtype == pl.Int64:
                rows["reference_is_json"] = references == references
            elif references.dtype != pl.String:
                return None
            rows["reference"] = references.cast(pl.String)
        if (uids := rest.pop("uid", None)) is not None:
            if uids.dtype != pl.String or uids.str.starts_with("pad").any():
                return None
            rows |= _parse_uids(uids.replace("", None), may_be_composite=not self.layout.plain)
        if "pred" in rest and rest["pred"].dtype == pl.String:
            rows["prediction_found"] = _are_found(rest["pred"], rows["response"])
        for name, convert in (("data_source", to_id), ("finish_reason", to_finish_reason)):
            if name in rest:
                rows[name] = pl.Series(
                    list(map(convert, rest.pop(name).to_list())), dtype=pl.String
                )
        others = pl.DataFrame(rest)
        no_text = self.layout.no_text
        return pl.DataFrame(rows).hstack(
            build_json_columns(others, no_text=no_text, all_numbers=True)
        )

    def _choose_reward_field(self, names: Container[str]) -> str:
        """In validation, a grader can overwrite `score`, so `reward` is the reliable field."""
        return "reward" if self.layout.split == "validation" and "reward" in names else "score"


def _is_found(prediction: Any, response: str | None) -> bool | None:
    """Whether a predicted number is in the response."""
    if not isinstance(prediction, str) or not prediction.isdecimal() or response is None:
        return None
    # Graders drop separators from numbers, so a miss is retried on the digits alone.
    found = prediction in response[-400:] or prediction in response
    return found or prediction in re.sub(r"\D", "", response)


def _parse_uids(uids: pl.Series, *, may_be_composite: bool) -> dict[str, pl.Series]:
    if not may_be_composite:
        return {"logged_group_id": uids}
    rollout, group, turn = uids.str.extract_groups(f"^{_UID.pattern}$").struct.unnest()
    return {
        "rollout_id": rollout,
        "logged_group_id": group.fill_null(uids),
        "turn": turn.cast(pl.Int64),
    }


def _are_found(predictions: pl.Series, responses: pl.Series) -> pl.Series:
    """`_is_found` for columns. Only the responses without an exact match go through Python."""
    numbers = predictions.set(~predictions.str.contains(r"^\d+$").fill_null(False), None)
    found = pl.select(pl.lit(responses).str.contains(pl.lit(numbers), literal=True)).to_series()
    missed = (~found).arg_true()
    retried = map(_is_found, numbers.gather(missed), responses.gather(missed))
    return found.scatter(missed, pl.Series(list(retried), dtype=pl.Boolean))


def _is_validation(sample: Sequence[Record]) -> bool:
    """Whether `reward` is the total that verl adds in validation, and not a grader's own field.

    That total equals `score`, unless DAPO's penalty for overlong responses has lowered it.
    """
    if not all("reward" in record and "request_id" not in record for record in sample):
        return False
    pairs = [(record["reward"], record.get("score", "")) for record in sample]
    numbers = [pair for pair in pairs if all(isinstance(value, int | float) for value in pair)]
    # One of the two has been through float32.
    gaps = [(reward - score) / max(1, abs(score)) for reward, score in numbers]
    lowered = sum(gap < -1e-5 for gap in gaps)
    is_dapo = "overlong_reward" in sample[0] or sample[0].keys() >= {"acc", "pred"}
    return not any(gap > 1e-5 for gap in gaps) and (is_dapo or lowered <= _FEW * len(sample))


def _is_composite(sample: Sequence[Record]) -> bool:
    """Whether uids are V1's `{prompt}_{trajectory}_{output}`, and not names that end in numbers.

    In V1 a uid names one row, and the first outputs of a prompt's trajectories share an input.
    """
    rows = [(parts, r) for r in sample if (parts := _UID.fullmatch(str(r.get("uid"))))]
    named = {(str(r.get("step")), parts[0]) for parts, r in rows}
    outputs = {(str(r.get("step")), parts[0], str(r.get("output"))) for parts, r in rows}
    first = {(str(r.get("step")), p[2], p[1], str(r.get("input"))) for p, r in rows if p[3] == "0"}
    inputs = {(step, prompt, text) for step, prompt, _, text in first}
    same_input = {(str(r.get("step")), parts[1], str(r.get("input"))) for parts, r in rows}
    # If each "trajectory" has its own constant input, the uids are really
    # `{name}_{prompt}_{sample}`.
    samples = len(inputs) == len(first) > 1 and 2 * len(same_input) <= len(named)
    return 2 * len(named) > len(outputs) and not samples if rows else True
