"""Explain why a run changed at one step. The causes are tested in order, and the first wins."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.base import map_metrics
from rlgroup_frames._measures.text.grams import ALIKE_SIBLINGS
from rlgroup_frames._measures.text.phrases import compare_phrases
from rlgroup_frames._measures.time.events import Event, Move
from rlgroup_frames._measures.time.wording import describe_move
from rlgroup_frames._words import list_some, shorten

Cause = Literal["mix", "grader", "policy", "environment", "unknown"]
# A metric is evidence from this z-score on.
PROVES = 3.5
_FEWEST_GROUPS = 8
# The wording has changed if a phrase's share moves by this much.
_REWORDED = 0.4
# A reward with more values than this is a graded score, which may follow the length.
_MOST_VERDICTS = 12
_OF_RESPONSES = ["loops", "length", "cut_off", "similarity", "tool_use", "turns"]
_NO_CHANGE = "No change shows in the prompts, the responses or the grading."


@dataclass
class Explanation:
    """The cause of an event, and the sentences that back it."""

    cause: Cause
    evidence: str
    # The change in reward, in two parts: from a different mix of prompts, and within like prompts.
    mix: float | None = None
    within: float | None = None
    # A typical response from before the event, and one from after it.
    examples: list[str | None] = field(default_factory=lambda: [None, None])


class SplitRecords:
    """The prompts and answers of one split at each step, read once for all its events.

    Texts are held as hashes, so this stays small even for a long run.
    """

    def __init__(self, t: Tables, run: str, split: str | None) -> None:
        self.tables, self.run, self.split = t, run, split
        self.is_ours = (pl.col("run_id") == run) & pl.col("split").eq_missing(split)

    @cached_property
    def groups(self) -> pl.DataFrame:
        task = pl.coalesce("task_id", "prompt_key")
        rows = self.tables["group_facts"].filter(self.is_ours, task.is_not_null())
        rows = rows.select("step", "reward_mean", task=pl.struct("data_source", task).hash())
        return rows.drop_nulls("reward_mean").collect()

    @cached_property
    def answers(self) -> pl.DataFrame:
        """One row per rollout. `said` is a hash of the prompt and the answer."""
        answer = pl.coalesce("answer_key", "response_key")
        rows = self.tables["answers"].filter(self.is_ours, answer.is_not_null()).drop_nulls("task")
        said = pl.struct("data_source", "task", answer).hash()
        return rows.select("step", "outcome", said=said).collect()


class CauseFinder:
    """Tests the causes of one event.

    It reads `runs`, `series`, `group_facts`, `sample` and `answers`.
    """

    def __init__(self, records: SplitRecords, event: Event) -> None:
        self._t, self._run, self._is_ours = records.tables, records.run, records.is_ours
        self._records, self._event = records, event
        self._is_near = pl.col("step").is_between(event.before[0], event.after[-1])
        self._is_after = pl.col("step") >= event.step
        proved = [move for move in event.list_shifts() if abs(move.z) >= PROVES]
        self._shares = [move for move in proved if move.metric == "batch_share"]
        # If the mix of data sources changed, only the metrics of single sources are evidence.
        self._proved = [move for move in proved if move.data_source or not self._shares]
        self._reward = next(
            (m for m in event.moves if (m.data_source, m.metric) == (None, "reward")), None
        )

    def explain(self) -> Explanation:
        lack = "" if len(self._sample) else " The log has no text to compare."
        explanation = (
            self._test_environment()
            or self._test_source_mix()
            or self._test_prompts()
            or self._test_responses()
            or self._test_grader()
            or self._test_right_answers()
            or self._test_collapse()
            or Explanation("unknown", f"{_NO_CHANGE}{lack}")
        )
        if explanation.mix is None and self._parts:
            explanation.mix, explanation.within, _ = self._parts
        return explanation

    def _list_moves(self, *metrics: str) -> list[Move]:
        """The clearest move of each of these metrics."""
        moves = sorted((m for m in self._proved if m.metric in metrics), key=lambda m: abs(m.z))
        return sorted({m.metric: m for m in moves}.values(), key=lambda m: metrics.index(m.metric))

    def _test_environment(self) -> Explanation | None:
        moves = self._list_moves("failures", "tool_errors")
        return Explanation("environment", _describe_moves(moves)) if moves else None

    @cached_property
    def _parts(self) -> tuple[float, float, float] | None:
        """The change in reward from the mix and within sources, and the latter's standard error."""
        moves = {(move.data_source, move.metric): move for move in self._event.moves}
        terms = [
            (move, (share.before + share.after) / 2)
            for (source, metric), move in moves.items()
            if metric == "reward" and (share := moves.get((source, "batch_share")))
        ]
        if not self._reward or not (terms or self._shares):
            return None
        within = sum(move.difference * weight for move, weight in terms)
        error = math.hypot(*(move.error * weight for move, weight in terms))
        return self._reward.difference - within, within, error

    def _test_source_mix(self) -> Explanation | None:
        if not self._shares or self._list_moves(
            "reward", "loops", "paid_if_right", "paid_if_wrong"
        ):
            return None
        text = _describe_moves([max(self._shares, key=lambda move: move.difference)])
        if self._parts:
            mix, within, error = self._parts
            if abs(within) > max(3 * error, 0.5 * abs(mix)):
                return None
            text += (
                f" That moved the reward by {mix:+.2f}; within sources it moved by {within:+.2f}."
            )
        return Explanation("mix", text)

    def _test_prompts(self) -> Explanation | None:
        """Whether the prompts changed within a source, by their earlier rewards or their words."""
        if (
            self._shares
            or self._list_moves("loops")
            or (self._test_grader() and not self._list_moves("length"))
        ):
            return None
        before, after = self._gains
        seen = [side.count() / max(1, len(side)) for side in (before, after)]
        if seen[1] >= 0.5 and after.count() >= _FEWEST_GROUPS:
            return self._test_earlier_rewards(before.drop_nulls(), after.drop_nulls())
        if seen[0] >= 0.8 and seen[1] <= 0.2 and len(after) >= _FEWEST_GROUPS:
            return Explanation(
                "mix", f"New prompts went from {1 - seen[0]:.0%} to {1 - seen[1]:.0%}."
            )
        prompts = self._sample.drop_nulls("prompt")
        sides = prompts.select(self._is_after).to_series()
        if phrases := [
            p for p in compare_phrases(prompts["prompt"], sides, 1) if abs(p[2] - p[1]) > 0.3
        ]:
            return Explanation("mix", f"The prompts changed: {_quote_phrases(phrases[:2])}.")
        old, new = (
            prompts["prompt"].filter(sides == side).str.len_chars() for side in (False, True)
        )
        if abs(_compare_lengths(old, new)) > 5:
            return Explanation(
                "mix", f"The prompts went from {_mean(old):.0f} to {_mean(new):.0f} characters."
            )
        return None

    @cached_property
    def _gains(self) -> list[pl.Series]:
        """For the groups on each side: their reward minus their prompt's previous reward."""
        groups, step, gains = self._records.groups, pl.col("step"), []
        for side in (self._event.before, self._event.after):
            now = groups.filter(step.is_between(side[0], side[-1]))
            earlier = (
                groups.filter(step < side[0], pl.col("task").is_in(now["task"].implode()))
                .group_by("task")
                .agg(earlier=pl.col("reward_mean").get(step.arg_max()))
            )
            both = now.join(earlier, "task", "left", maintain_order="left")
            gains.append(both["reward_mean"] - both["earlier"])
        return gains

    def _test_earlier_rewards(self, before: pl.Series, after: pl.Series) -> Explanation | None:
        if not self._reward or not self._reward.matters:
            return None
        # A prompt's reward normally rises between two uses. The earlier side shows by how much.
        usual = _mean(before) if len(before) >= _FEWEST_GROUPS else max(0.0, _mean(after))
        within, whole = _mean(after) - usual, self._reward.difference
        if within / whole > 0.4:
            return None
        text = (
            "Different prompts were sampled. Compared with their own earlier rewards, "
            f"they moved by {within:+.2f}."
        )
        return Explanation("mix", text, whole - within, within)

    @cached_property
    def _sample(self) -> pl.DataFrame:
        rows = self._t["sample"].filter(self._is_ours, self._is_near).collect()
        # If the mix changed, compare only the source that moved most.
        if self._shares and self._proved:
            source = max(self._proved, key=lambda move: abs(move.z)).data_source
            rows = rows.filter(data_source=source)
        return rows

    @cached_property
    def _phrases(self) -> list[tuple[str, float, float]]:
        is_after = self._sample.select(self._is_after).to_series()
        return compare_phrases(self._sample["words"], is_after, ALIKE_SIBLINGS)

    def _is_reworded(self) -> bool:
        return any(abs(after - before) > _REWORDED for _, before, after in self._phrases)

    def _test_responses(self) -> Explanation | None:
        others = (name for name, one in map_metrics().items() if one.kind in ("defect", "behavior"))
        moves = self._list_moves(*_OF_RESPONSES, *others)
        # Wording drifts in any run, so by itself it counts only where the grading is unchanged.
        is_reworded = not self._test_grader() and self._is_reworded()
        return self._blame_policy(moves) if moves or is_reworded else None

    def _test_right_answers(self) -> Explanation | None:
        moves = self._list_moves("right_answers")
        return self._blame_policy(moves) if moves else None

    def _test_collapse(self) -> Explanation | None:
        """A policy that has already collapsed keeps changing, with no further cause."""
        loops = (m for m in self._event.moves if (m.data_source, m.metric) == (None, "loops"))
        share = min((min(move.before, move.after) for move in loops), default=0)
        text = "The policy was already broken: most responses loop, both before and after."
        return Explanation("policy", text) if share > 0.5 else None

    def _blame_policy(self, moves: list[Move]) -> Explanation:
        words = f"Wording: {_quote_phrases(self._phrases[:3])}." if self._phrases else ""
        examples = []
        for side in (~self._is_after, self._is_after):
            rows, length = self._sample.filter(side), pl.col("response_chars")
            typical = rows.sort((length - length.median()).abs(), maintain_order=True)["words"]
            examples.append(shorten(typical[0], 400) if len(typical) else None)
        return Explanation(
            "policy", f"{_describe_moves(moves[:3])} {words}".strip(), examples=examples
        )

    def _test_grader(self) -> Explanation | None:
        if self._is_reward_following_responses():
            return None
        if moves := self._list_moves("paid_if_right", "paid_if_wrong"):
            outcome = self._t["runs"].filter(run_id=self._run).collect()["outcome"].item()
            unit = f" That reward is the component {outcome}." if outcome else ""
            return Explanation("grader", _describe_moves(moves) + unit)
        return self._regraded

    def _is_reward_following_responses(self) -> bool:
        """Whether the reward is a graded score that may just follow changed responses."""
        lengths = [move for move in self._event.moves if move.metric == "length"]
        has_moved = any(abs(m.difference) > max(0.1 * m.before, 3 * m.error) for m in lengths)
        is_score = self._sample["reward"].n_unique() > _MOST_VERDICTS
        return is_score and (has_moved or self._is_reworded())

    @cached_property
    def _regraded(self) -> Explanation | None:
        """Whether the same answers to the same prompts are graded differently after the step."""
        if not self._reward or not self._reward.matters:
            return None
        answers, outcome = self._records.answers, pl.col("outcome")
        now = answers.filter(self._is_after, self._is_near).group_by("said").agg(new=outcome.mean())
        then = answers.filter(~self._is_after, pl.col("said").is_in(now["said"].implode()))
        both = then.group_by("said").agg(old=outcome.mean()).join(now, "said")
        old, new = both.drop_nulls(["old", "new"]).select("old", "new")
        gap = new - old
        if len(gap) < _FEWEST_GROUPS:
            return None
        is_sure = abs(_mean(gap)) > PROVES * _std(gap) / math.sqrt(len(gap))
        if not is_sure or _mean(gap) / self._reward.difference < 0.4:
            return None
        text = f"{len(gap):,} answers were repeated for the same prompt. They got {_mean(old):.2f}"
        return Explanation("grader", f"{text} before, and {_mean(new):.2f} now.")


def _describe_moves(moves: list[Move]) -> str:
    text = "; ".join(describe_move(m.metric, m.data_source, m.before, m.after) for m in moves)
    return f"{text[:1].upper()}{text[1:]}." if text else ""


def _quote_phrases(phrases: list[tuple[str, float, float]]) -> str:
    return list_some(f'"{shorten(text, 120)}" {a:.0%} → {b:.0%}' for text, a, b in phrases)


def _mean(values: pl.Series) -> float:
    return float(values.to_numpy().mean())


def _std(values: pl.Series) -> float:
    return float(values.to_numpy().std())


def _compare_lengths(first: pl.Series, second: pl.Series) -> float:
    if min(len(first), len(second)) < _FEWEST_GROUPS:
        return 0.0
    error = math.hypot(*(_std(side) / math.sqrt(len(side)) for side in (first, second)))
    # A counter in a prompt gains a digit now and then.
    return (_mean(second) - _mean(first)) / max(error, 0.3)
