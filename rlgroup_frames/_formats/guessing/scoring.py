"""Score how well each field of a table fits each role, by its name and its values.

A role is one of our columns. A usual name gets 3 points or more, a name that ends in the role's
word gets 2, and a loosely related name gets 1. The values add or subtract points. A field needs
`ENOUGH` to be chosen.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from typing import Any

from rlgroup_frames._formats.guessing.fields import VERDICTS, list_aliases, match_names, to_words
from rlgroup_frames._formats.messages import get_role
from rlgroup_frames._formats.nested import flatten
from rlgroup_frames._formats.values import BadRecord, to_count, to_number
from rlgroup_frames._io.records import Record

ENOUGH = 1.5
# The score of a name such as `valid` or `avg_score`, which is the reward only if nothing else is.
LAST_RESORT = ENOUGH
_SHORTEST_TEXT, _MOST_PARTS = 15, 30
# These name a run or a step in some logs, and number a prompt's rollouts in others.
MAY_COUNT_SAMPLES = ["run", "iteration", "iter"]


def _match_any(choices: str) -> Callable[[str], Any]:
    return re.compile(rf"\b({choices.replace(' ', '|')})s?\b").search


_names_settings = _match_any("config arg param hyperparameter setting summary baseline reference")
_names_statistic = _match_any(
    "mean avg average std var min max best worst num n count running ema batch"
)
_names_no_reward = _match_any(
    "ref old prev weight scale coef threshold time id token confidence version"
)
_names_bookkeeping = _match_any(
    "id idx index step epoch seed time timestamp sec second ms latency duration elapsed cost token "
    "len length temperature truncated version"
)
_MAY_BE_REWARD = re.compile("valid|ok|pass|match|won|win|f1|r|rew|return|grade|rating")
_MEAN = re.compile("(mean|avg|average) (reward|score)|(reward|score) (mean|avg)|pass rate")
_names_shaping = _match_any("format length len penalty bonus style tag kl repetition")
_names_other_author = _match_any(
    "judge grader critic verifier teacher system gold golden ground gt true correct expected "
    "target ref tool env error feedback reward"
)
_names_policy = _match_any("model policy actor agent assistant llm generated predicted sampled")
_names_verdict = _match_any("valid ok pass passed match correct solved")
_names_training = _match_any("loss kl advantage lr grad")
_TOTAL = {"total", "final", "overall", "combined", "weighted", "episode", "sum", "value"}
_FILLER = re.compile("text|str|raw|full|preview|excerpt|snippet|index|idx|number|num|no|list")
# For each role: the final words that clearly name it, and those that only loosely do.
_LAST_WORDS = {
    "prompt": ("prompt question query problem instruction", "context"),
    "response": (
        "response completion generation output reply generated gen resp",
        "answer text content solution reasoning cot prediction predicted pred rollout code",
    ),
    "step": ("step iteration iter", "batch"),
}


@lru_cache(maxsize=1 << 14)
def score_name(role: str, path: str) -> float:
    """The points that a field gets for its name alone."""
    holder, _, leaf = path.rpartition(".")
    if _names_settings(to_words(holder)):
        return 0
    if role == "reward":
        return _score_reward_name(to_words(holder), to_words(leaf))
    if holder and _names_other_author(to_words(holder)):
        return 0
    usual = [name for name in list_aliases(role) if name != "answer"]
    if places := [n for n, name in enumerate(usual) if match_names([leaf], [name])]:
        # Beside a global step, `step` counts the steps of an episode.
        return (2.5 if holder else 3) - places[0] / 100 + (role == "step" and 0 < places[0] < 5)
    said = to_words(leaf)
    if role not in _LAST_WORDS or _names_other_author(said) or _names_settings(said):
        return 0
    if _names_statistic(re.sub("batch| num$", "", said)) or (role == "step" and said.endswith("s")):
        return 0
    meaningful = [word for word in said.split() if not _FILLER.fullmatch(word)] or [said]
    last = meaningful[-1].removesuffix("s")
    clear, loose = (last in names.split() for names in _LAST_WORDS[role])
    return 2 if clear or (loose and _names_policy(said)) else int(loose)


def _score_reward_name(holder: str, leaf: str) -> float:
    core = [word.removesuffix("s") for word in leaf.split() if word not in _TOTAL]
    holder = re.sub(r" (details?|breakdown|components|parts|terms|info|dict)$", "", holder)
    within = holder.rpartition(" ")[2].removesuffix("s")
    verdict = re.sub(r"^(is|was|answer|final|task|total|episode) ", "", leaf)
    is_weak = _MAY_BE_REWARD.fullmatch(verdict) and within not in ("reward", "score")
    if is_weak or _MEAN.fullmatch(leaf):
        return LAST_RESORT
    if _names_statistic(leaf.replace("batch rewards", "")) or _names_no_reward(leaf):
        return 0
    if core == ["reward"] or (within == "reward" and core in ([], ["score"])):
        return 4 - 0.1 * bool(holder) - 0.01 * (leaf != "reward")
    if within == "score" and not core:
        return 3.5
    if within == "reward" or "reward" in core:
        return 2.25
    is_verdict = match_names([verdict], VERDICTS) or match_names([leaf], VERDICTS)
    if core == ["score"] or is_verdict:
        return (2.75 if is_verdict else 3.5) - bool(holder)
    if within == "score" or "score" in core:
        return 2.25 - bool(holder and within != "score")
    if not core or _names_shaping(leaf) or within == "metric":
        return 1
    return LAST_RESORT * bool(match_names(core[-1:], VERDICTS)) or bool(match_names(core, VERDICTS))


def may_measure(path: str) -> bool:
    """Whether a number with this name could be a rollout's score."""
    said = to_words(path)
    return not (_names_bookkeeping(said) or _names_training(said) or _names_settings(said))


def as_numbers(value: Any) -> list[float]:
    """All numbers in a value, which may be a nested list."""
    if isinstance(value, list):
        return [found for item in value for found in as_numbers(item)]
    try:
        return [] if (found := to_number(value, "")) is None else [found]
    except BadRecord:
        return []


def is_text(value: Any) -> bool:
    """Whether a value is text or messages, or lists them."""
    if isinstance(value, list):
        return any(map(is_text, value))
    return isinstance(value, str) or get_role(value) is not None


class Scores:
    """The fields of some records, nested ones too, and how well each would fill each role."""

    def __init__(self, sample: Sequence[Record], given: dict[str, str]) -> None:
        rows = [flatten(record, 3) for record in sample]
        paths = dict.fromkeys(path for row in rows for path in row)
        self.values = {path: [row.get(path) for row in rows] for path in paths}
        self.taken = {role: path for role, path in given.items() if path in paths}
        self.n_rows = len(rows)

    def rank(self, role: str) -> dict[str, float]:
        """The unused fields whose names suit a role, with their points, best first.

        If there is a method `_weigh_<role>`, it adds or subtracts points for the field's values.
        """
        free = [p for p in self.values if score_name(role, p) and p not in self.taken.values()]
        weigh = getattr(self, f"_weigh_{role}", lambda path: 0)
        points = {path: score_name(role, path) + weigh(path) for path in free}
        return dict(sorted(points.items(), key=lambda item: -item[1]))

    def varies(self, path: str) -> bool:
        return len(set(map(str, self.values[path]))) > 1

    def list_measures(self) -> list[str]:
        """The numbers and verdicts that vary, whatever their names."""
        numbers = (path for path, values in self.values.items() if as_numbers(values))
        return [
            p
            for p in numbers
            if may_measure(p) and not _names_statistic(to_words(p)) and self.varies(p)
        ]

    def _weigh_reward(self, path: str) -> float:
        if not as_numbers(self.values[path]):
            return -2
        name, leaf = score_name("reward", path), to_words(path.rpartition(".")[2])
        if _MEAN.fullmatch(leaf):
            # A mean over judges differs among siblings. One over a group or a batch does not.
            roles = ("prompt", "task_id", "group_id", "step")
            keys = [v for p, v in self.values.items() if any(score_name(r, p) for r in roles)]
            tasks = list(map(str, zip(*keys, strict=True)))
            return 0 if _differs_within(tasks, self.values[path]) else -4
        is_verdict = name == LAST_RESORT and _names_verdict(to_words(path))
        if is_verdict and max(as_numbers(self.values[path])) > 1:
            return -4  # a count
        if "." in path and list in map(type, self.values[path]) and not self._lists_responses:
            return -4  # a reward for each turn
        if self._lists_responses and self._is_beside_a_list(path):
            return -4  # a summary of the group
        if leaf in ("total", "overall") and name < 2:
            has_parts = any(score_name("reward", other) > ENOUGH for other in self.values)
            return 4 if self._is_total(path) else has_parts
        is_part = name < 3 and _names_shaping(to_words(path))
        return 4 if self._is_total(path) else -0.8 * bool(is_part)

    def _is_beside_a_list(self, path: str) -> bool:
        lists = [p for p, values in self.values.items() if type(values[0]) is list]
        return path not in lists and any(score_name("reward", p) > 2.5 for p in lists)

    def _is_total(self, path: str) -> bool:
        """Whether a field is the sum of all the other rewards."""
        others = [p for p in self.values if p != path and score_name("reward", p)]
        if len(others) > _MOST_PARTS:
            return False
        sure = [p for p in others if score_name("reward", p) != LAST_RESORT]
        for parts in (others, sure, [p for p in sure if not match_names([p], VERDICTS)]):
            columns = [as_numbers(self.values[p]) for p in [path, *parts]]
            rows = zip(*filter(None, columns), strict=False)
            if sum(map(any, columns)) > 2 and all(abs(sum(r) - 2 * r[0]) < 1e-3 for r in rows):
                return self.varies(path)
        return False

    @cached_property
    def _lists_responses(self) -> bool:
        firsts = (v[0] for path, v in self.values.items() if score_name("response", path) >= 2)
        return any(type(value) is list and str in map(type, value) for value in firsts)

    def _weigh_prompt(self, path: str) -> float:
        values = self.values[path]
        if not any(value and is_text(value) for value in values):
            return -1.2
        is_shared = 2 * len(set(map(str, values))) <= self.n_rows
        return 0.6 * (is_shared and score_name("prompt", path) < 2) if self.varies(path) else -0.4

    def _weigh_response(self, path: str) -> float:
        """A response is long text, and siblings whose rewards differ do not share it."""
        values, name = self.values[path], score_name("response", path)
        if not any(map(is_text, values)):
            return -1.2 if name > 2.5 or path.lower() != "answer" else 0.5
        length = sum(len(str(value)) for value in values) / self.n_rows
        is_short = length < _SHORTEST_TEXT
        if name < 2 and is_short and to_words(path) not in ("answer", "text", "content"):
            return 0  # a final answer, extracted from the response
        bonus = 0.4 * length / (length + 100) * (name <= 2)
        # Prefer a field with the reward's prefix, as `tuned.response` beside `tuned.reward`.
        owners = {to_words(p).partition(" ")[0] for p in (path, self.taken.get("reward", ""))}
        bonus += 0.45 * (len(owners) == 1)
        lists_several = any(type(v) is list and len(set(map(str, v))) > 1 for v in values)
        if lists_several or self._differs_among_siblings(path):
            return bonus + (name < 2)
        if self._differs_among_siblings(self.taken.get("reward", "")):
            return -1.2
        # Without siblings to compare, these names usually hold the task's text.
        return bonus + 0.5 * (
            name < 2 and not _match_any("text content solution code")(to_words(path))
        )

    def _weigh_step(self, path: str) -> float:
        """A training step rises through a log, and does not start again every few rows."""
        name, steps = score_name("step", path), list(map(to_count, self.values[path]))
        if self.counts_turns(path) or self._counts_samples(path):
            return -4
        if name > 2.5 and "." not in path:
            return 0
        whole = [step for step in steps if step is not None]
        falls = sum(b < a for a, b in pairwise(whole))
        if not whole or list in map(type, self.values[path]) or falls > len(whole) / 10:
            return -4
        return 0.5 * (
            self.varies(path) and any(_names_training(to_words(other)) for other in self.values)
        )

    def counts_turns(self, path: str) -> bool:
        """Whether a field counts 1, 2, 3, 1, 2 through episodes, as their prompts grow."""
        steps = list(map(to_count, self.values[path]))
        pairs = [(a, b) for a, b in pairwise(steps) if a is not None and b is not None]
        ends = [a for a, b in pairs if b != a + 1]
        if not 3 <= len(ends) < 0.8 * len(pairs) or any(b > 1 and b != a + 1 for a, b in pairs):
            return False
        tasks = self._list_tasks(["group_id", "task_id"])
        asked = list(map(str, self.values.get(self.taken.get("prompt", ""), [])))
        grows = tasks and len(set(asked)) > len(set(tasks))
        return bool(grows) or (len(set(ends)) > 1 and 4 * sum(a == b for a, b in pairs) < len(ends))

    def list_part_counters(self) -> list[str]:
        """The fields that number the rows of one rollout, such as its turns or segments.

        Those rows share a rollout id and a reward, and rollouts have different numbers of them.
        Siblings under one id would differ in their rewards, and be equally many.
        """
        ids = match_names(self.values, list_aliases("rollout_id"))
        id_field = self.taken.get("rollout_id") or next(iter(ids), None)
        rewards = self.values.get(self.taken.get("reward", ""), [])
        if id_field is None or len(set(as_numbers(rewards))) < 2:
            return []
        by_id = groupby(range(self.n_rows), self.values[id_field].__getitem__)
        rollouts = [list(rows) for name, rows in by_id if name is not None]
        # The sample may end in the middle of a rollout.
        split = [rows for rows in rollouts[:-1] if len(rows) > 1]
        if len(split) < 3 or len({len(rows) for rows in rollouts[:-1]}) < 2:
            return []
        known = (filter(math.isfinite, as_numbers([rewards[n] for n in rows])) for rows in split)
        if any(len(set(own)) > 1 for own in known):
            return []

        def counts_rows(path: str, first: int) -> bool:
            counts = ([to_count(self.values[path][n]) for n in rows] for rows in split)
            n_fitting = sum(own == list(range(first, first + len(own))) for own in counts)
            # A few lost rows must not change how the whole log is read.
            return n_fitting >= 0.9 * len(split)

        free = (path for path in self.values if path not in self.taken.values())
        return [path for path in free if counts_rows(path, 0) or counts_rows(path, 1)]

    def _counts_samples(self, path: str) -> bool:
        """Whether a field counts up through each task's adjacent rollouts, and starts again."""
        counts = list(map(to_count, self.values[path]))
        is_group = list in map(type, self.values.get(self.taken.get("reward", ""), []))
        if is_group or None in counts or not match_names([path], MAY_COUNT_SAMPLES):
            return False
        within, between = list[tuple[int, int]](), list[tuple[int, int]]()
        for (task, a), (other, b) in pairwise(zip(self._list_tasks(), counts, strict=False)):
            (within if task == other else between).append((a or 0, b or 0))
        counts_up = all(b == a + 1 for a, b in within) and all(b <= 1 for _, b in between)
        return counts_up and 0 < len(between) <= len(within)

    def _weigh_run_id(self, path: str) -> float:
        return -4 * ("." in path or self._counts_samples(path))

    def _weigh_group_id(self, path: str) -> float:
        """`task` and `group` often name a dataset or an experiment, with many prompts each."""
        prompts = len(set(map(str, self.values.get(self.taken.get("prompt", ""), []))))
        is_coarse = 3 * len(set(map(str, self.values[path]))) <= prompts <= self.n_rows / 2
        return -4 * ("." in path or bool(is_coarse and match_names([path], ["task", "group"])))

    def _weigh_task_id(self, path: str) -> float:
        """Reject an id that starts again in each batch, and so is reused for other prompts."""
        pairs = zip(map(str, self.values[path]), self._list_tasks(["prompt"]), strict=False)
        blocks = [pair for pair, _ in groupby(pairs)]
        is_adjacent = any(a[0] == b[0] for a, b in pairwise(blocks))
        is_reused = 2 * len(dict(blocks)) <= len(set(blocks)) <= self.n_rows / 2
        restarts = blocks and is_reused and not is_adjacent and path != "task_id"
        return -4 if restarts else self._weigh_group_id(path)

    def _weigh_data_source(self, path: str) -> float:
        """Reject a number that differs among siblings: it is a worker's id, not a data source."""
        is_numbered = all(map(as_numbers, self.values[path])) or to_words(path).endswith(" id")
        is_setting = "." in path and not match_names([path.rpartition(".")[2]], ["data_source"])
        return -4 * (is_setting or (is_numbered and self._differs_among_siblings(path)))

    def _weigh_status(self, path: str) -> float:
        """Reject a status with values such as "passed": there, "failed" means a wrong answer."""
        said = {str(value).lower() for value in self.values[path]}
        return -4 * bool("." in path or said & {"pass", "passed", "correct", "incorrect", "wrong"})

    def _list_tasks(self, roles: Sequence[str] = ("group_id", "prompt", "task_id")) -> list[str]:
        """Each row's value in the first of these roles that has a field."""
        keys = [self.values[self.taken[role]] for role in roles if role in self.taken]
        return list(map(str, keys[0])) if keys else []

    def _differs_among_siblings(self, path: str) -> bool:
        """Whether a field differs within some task. False if rows have no task or no siblings."""
        return _differs_within(self._list_tasks(), self.values.get(path, []))


def _differs_within(tasks: list[str], values: list[Any]) -> bool:
    return len(set(zip(tasks, map(str, values), strict=False))) > len(set(tasks))
