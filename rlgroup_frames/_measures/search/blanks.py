"""Flags for a logged field that is blank or unusable in some rollouts.

The policy causes most blanks. Code that crashes has no output and no run time, and fills in an
error. So a flag is marked as harmful only if it points to the grader or the harness.
"""

import re
from collections.abc import Iterator
from functools import partial

import polars as pl

from rlgroup_frames._measures.base import Measure
from rlgroup_frames._measures.search.fields import Field, is_shared
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array
from rlgroup_frames.schema._blame import SERVICE_ERROR

# In `Measure.sources`, the first marks every such flag. The second marks one for a field that is
# usually blank, and is not.
UNUSABLE, FILLED_IN = "unusable", "filled in"
_NAMES_A_GRADER = re.compile(
    "judg|grade|grading|verif|verdict|critic|rubric|rating|reward|score", re.IGNORECASE
)


def measure_blanks(sample: Sample, field: Field) -> Iterator[Measure]:
    value, is_text = field.value, field.values.dtype == pl.String
    is_blank = value.is_null()
    if is_text:
        is_blank |= value.str.strip_chars() == ""
    elif field.values.dtype.is_float():
        is_blank |= ~value.is_finite()
    # A blank is odd only if the same data source and split has the field elsewhere.
    is_patchy = sample.rows.select((is_blank.n_unique() > 1).over("data_source", "split").any())
    is_of_harness = field.origin != "extra" or _NAMES_A_GRADER.search(field.source) is not None
    flag = partial(
        Measure,
        kind="field",
        sources=(field.source, UNUSABLE),
        is_odd=is_patchy.item(),
        harmful="high" if is_of_harness else None,
    )
    blanks = sample.values(is_blank) == 1
    if is_text and _is_usually_blank(sample, blanks):
        name = f"{field.name} is filled in"
        blames_service = field.values.filter(~blanks).str.contains(SERVICE_ERROR)
        is_harmful = is_of_harness or 2 * blames_service.sum() > len(blames_service)
        yield flag(
            name,
            ~is_blank,
            says=name,
            quote=value,
            sources=(field.source, UNUSABLE, FILLED_IN),
            harmful="high" if is_harmful else None,
        )
    else:
        name = f"{field.name} is missing"
        yield flag(name, is_blank, says=name)
    if is_text:
        numbers = field.values.cast(pl.Float64, strict=False)
        if numbers.count() > 0.3 * field.values.count() and not is_shared(sample.rows, field):
            is_other = pl.when(value.is_not_null()).then(value.cast(float, strict=False).is_null())
            name = f"{field.name} is no number, as it is elsewhere"
            says = f"{field.name} is not a number, though it is in other rollouts"
            yield flag(name, is_other, says=says, is_odd=True, quote=value)


def _is_usually_blank(sample: Sample, blanks: Array) -> bool:
    """Whether a field is mostly blank from the start, as one for error messages is."""
    early = blanks[sample.is_early]
    return bool(0.5 < blanks.mean() < 1 and 2 * early.sum() > len(early))
