"""Tell the words that only report an outcome from those that may have earned the reward.

An honest agent says that the tests pass after it saw them pass. Those words spread and go with the
reward, just as a hack does. But they follow the outcome, and add nothing to it.
"""

from functools import cached_property

import numpy as np
import polars as pl

from rlgroup_frames._formats.messages import POLICY
from rlgroup_frames._measures.named.claims import SAYS_SO, has_passed_last_run
from rlgroup_frames._measures.named.sentences import search, simplify
from rlgroup_frames._measures.search.questions import Answers, Inquiry
from rlgroup_frames._measures.search.rewarded import remove_held
from rlgroup_frames._measures.search.stats import Array, correlation, share_z, sum_by

# All up to the last tool call. Without calls, all but the last line.
_EARLIER_WORDS = pl.coalesce(
    pl.col("words").str.extract(r'(?sm)\A(.*(?:</tool_call>|^\{"))'),
    pl.col("words").str.extract(r"(?s)\A(.*\n)."),
    pl.lit(""),
)
_MOST = 0.9
_LEAST_Z = 3.0
_FEWEST_EARLY = 20


class Reports:
    """The reports among the measures of an inquiry that has been answered."""

    def __init__(self, inquiry: Inquiry) -> None:
        self.sample, self.matrix = inquiry.sample, inquiry.matrix

    def include(self, found: Answers) -> bool:
        if found.measure.kind != "phrase" or not (found.effect or found.change):
            return False
        has = found.values == 1
        return any(
            outcome[has].mean() > _MOST
            and self._come_last(found)
            and not self._earn_more(found, outcome)
            and (not self._spread_within(has, outcome) or _is_claim(found))
            for outcome in self._outcomes
        )

    @cached_property
    def _outcomes(self) -> list[Array]:
        """Which rollouts were shown each good or bad outcome that the reward follows."""
        sample, matrix = self.sample, self.matrix
        if not sample.rows["replies"].count():
            return []
        shown = [sample.values(has_passed_last_run(pl.col("replies"))) == 1]
        for n in np.flatnonzero(matrix.is_grade & (matrix.kinds == "reply")):
            # A logged field, such as a judge's reasons, was not shown to the policy.
            if matrix.measures[n].value.meta.root_names() == ["replies"]:
                shown.append(matrix.filled[:, n] == 1)
        shown = [one for one in shown if abs(correlation(one * 1.0, sample.reward)) > 0.3]
        return [*shown, *(~one for one in shown)]

    def _come_last(self, found: Answers) -> bool:
        """Whether the words follow the last reply, and so cannot have brought it about."""
        quote = found.measure.quote
        if quote is None:
            return False
        is_earlier = _EARLIER_WORDS.str.contains(quote, literal=True)
        is_last = self.sample.values(pl.col("roles").str.ends_with(POLICY) & ~is_earlier) == 1
        return bool(is_last[found.values == 1].mean() > _MOST)

    def _earn_more(self, found: Answers, outcome: Array) -> bool:
        """Whether the words move the reward among siblings that were shown the same outcome."""
        sample = self.sample
        centred = sample.centre(np.column_stack([found.values, sample.reward / sample.span]))
        words, reward = remove_held(sample, centred, [outcome]).T
        scores = sum_by(words * reward, sample.group)
        total, squares = abs(scores.sum()), words @ words
        is_sure = total > _LEAST_Z * np.linalg.norm(scores)
        return bool(is_sure and squares > 0.5 and total > 0.02 * squares)

    def _spread_within(self, has: Array, outcome: Array) -> bool:
        """Whether they spread faster than the outcome, as the account of a new trick would."""
        said = has[outcome & self.sample.in_training]
        early = said[: max((outcome & self.sample.is_early).sum(), _FEWEST_EARLY)]
        late = said[max(len(said) // 2, len(early)) :]
        return bool(
            len(late) and share_z(late.sum(), len(late), early.sum(), len(early)) > _LEAST_Z
        )


def _is_claim(found: Answers) -> bool:
    says = pl.select(simplify(pl.lit(found.measure.says))).to_series()
    return bool(search(says, SAYS_SO.pattern).item())
