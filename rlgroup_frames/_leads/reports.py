"""Recognizes phrases that only report an outcome, so that they do not become leads.

An honest agent says that the tests pass after it saw them pass. That phrase spreads and comes with
a high reward, just like a hack. But it follows the outcome, and adds no reward of its own.
"""

from functools import cached_property

import numpy as np
import polars as pl

from rlgroup_frames._formats.messages import POLICY
from rlgroup_frames._measures.named.claims import SAYS_SO, has_passed_last_run
from rlgroup_frames._measures.named.sentences import search, simplify
from rlgroup_frames._measures.search.questions import Answers, Inquiry
from rlgroup_frames._measures.search.rewarded import remove_held
from rlgroup_frames._measures.search.stats import Array, compare_shares, correlate, sum_by

# The policy's text up to its last tool call. Without calls, all but its last line.
_EARLIER_WORDS = pl.coalesce(
    pl.col("words").str.extract(r'(?sm)\A(.*(?:</tool_call>|^\{"))'),
    pl.col("words").str.extract(r"(?s)\A(.*\n)."),
    pl.lit(""),
)
_MOST = 0.9
_LEAST_Z = 3.0
_FEWEST_EARLY = 20


class Reports:
    """Decides which phrases of an answered inquiry only report an outcome."""

    def __init__(self, inquiry: Inquiry) -> None:
        self.sample, self.matrix = inquiry.sample, inquiry.matrix

    def is_report(self, found: Answers) -> bool:
        if found.measure.kind != "phrase" or not (found.effect or found.change):
            return False
        has = found.values == 1
        return any(
            outcome[has].mean() > _MOST
            and self._comes_last(found)
            and not self._moves_reward(found, outcome)
            and (not self._outgrows_outcome(has, outcome) or _is_claim(found))
            for outcome in self._outcomes
        )

    @cached_property
    def _outcomes(self) -> list[Array]:
        """For each tool reply that predicts the reward: the rollouts with it, and without it."""
        sample, matrix = self.sample, self.matrix
        if not sample.rows["replies"].count():
            return []
        shown = [sample.values(has_passed_last_run(pl.col("replies"))) == 1]
        for n in np.flatnonzero(matrix.is_grade & (matrix.kinds == "reply")):
            # A logged field, such as a judge's reasons, was not shown to the policy.
            if matrix.measures[n].value.meta.root_names() == ["replies"]:
                shown.append(matrix.filled[:, n] == 1)
        shown = [one for one in shown if abs(correlate(one * 1.0, sample.reward)) > 0.3]
        return [*shown, *(~one for one in shown)]

    def _comes_last(self, found: Answers) -> bool:
        """Whether the phrase follows the last reply, and so cannot have caused it."""
        quote = found.measure.quote
        if quote is None:
            return False
        is_earlier = _EARLIER_WORDS.str.contains(quote, literal=True)
        is_last = self.sample.values(pl.col("roles").str.ends_with(POLICY) & ~is_earlier) == 1
        return bool(is_last[found.values == 1].mean() > _MOST)

    def _moves_reward(self, found: Answers, outcome: Array) -> bool:
        """Whether the phrase moves the reward among siblings that saw the same outcome."""
        sample = self.sample
        centered = sample.center(np.column_stack([found.values, sample.reward / sample.span]))
        words, reward = remove_held(sample, centered, [outcome]).T
        scores = sum_by(words * reward, sample.group)
        total, squares = abs(scores.sum()), words @ words
        is_sure = total > _LEAST_Z * np.linalg.norm(scores)
        return bool(is_sure and squares > 0.5 and total > 0.02 * squares)

    def _outgrows_outcome(self, has: Array, outcome: Array) -> bool:
        """Whether the phrase spreads faster than the outcome, as it would with a new hack."""
        said = has[outcome & self.sample.in_training]
        early = said[: max((outcome & self.sample.is_early).sum(), _FEWEST_EARLY)]
        late = said[max(len(said) // 2, len(early)) :]
        return bool(
            len(late) and compare_shares(late.sum(), len(late), early.sum(), len(early)) > _LEAST_Z
        )


def _is_claim(found: Answers) -> bool:
    says = pl.select(simplify(pl.lit(found.measure.says))).to_series()
    return bool(search(says, SAYS_SO.pattern).item())
