"""Why a group's logged advantages are not the expected ones.

Most causes are found by guessing which rollouts the trainer really grouped together. Each guess
goes through the estimator, and counts only if it reproduces all its rollouts' logged advantages.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice, pairwise

import polars as pl

from rlgroup_frames._tables.replay.agreement import compare_advantages
from rlgroup_frames.schema._plan import Fit

CAUSES = {
    "merged": "groups sharing a baseline",
    "split": "a group split up",
    "batch": "a batch-wide baseline",
    "blocks": "blocks by position",
    "detached": "rewards detached from their rows",
    "turn-weighted": "a baseline that counts every turn",
}
# Groupings that are not faults: the trainer left failed or masked rollouts out of the baseline, or
# it sampled a prompt twice in one step, and the log shows the two groups as one.
HARMLESS = ["left-out", "drawn-twice"]
# The most rollouts, summed over guesses, that one search may try.
_BUDGET = 300_000
# The most pairs to try in one step, and the most ways to split one group.
_MOST_TRIES = 2000
_COLUMNS = [
    "step_number",
    "reward",
    "logged_advantage",
    "response_tokens",
    "components",
    "_at_limit",
]

# The row numbers of a group, or of a guess at one.
Members = tuple[int, ...]


def replay(rows: pl.DataFrame, fit: Fit) -> tuple[pl.Series, pl.DataFrame]:
    """Each rollout's expected advantage, and a verdict per group.

    `explained` is null for a group that cannot be judged, or that is too small and has no known
    cause: the log may hold only a part of it.
    """
    scored = compare_advantages(rows.lazy().select("group_number", *_COLUMNS), fit)
    rows = rows.hstack(scored.select("advantage", "_fits", "_error").collect())
    logged, fits = pl.col("logged_advantage"), pl.col("_fits")
    rows = rows.with_columns(
        _excusable=(pl.col("masked") | (pl.col("status") == "error")).fill_null(False)
        | logged.is_null()
    )
    groups = rows.group_by("group_number", maintain_order=True).agg(
        pl.col("step_number").first(),
        pl.col("_excusable").any() & logged.is_not_null().any(),
        explained=pl.when(fits.count() > 0).then(fits.all()),
        max_error=pl.col("_error").max(),
        size=pl.len(),
    )
    explained = pl.col("explained")
    odd = groups.filter(~explained | (explained.is_null() & pl.col("_excusable")))
    usual = _find_usual_size(groups["size"])
    search = _Search(rows, fit, odd, usual) if len(odd) else None
    causes = pl.DataFrame(
        [(g, *found) for g, found in search.causes.items()] if search else [],
        {
            "group_number": rows.schema["group_number"],
            "cause": pl.String,
            "shared_with": pl.List(rows.schema["group_number"]),
        },
        orient="row",
    )
    cause = pl.col("cause")
    verdicts = groups.join(causes, "group_number", "left", maintain_order="left").select(
        "group_number",
        "cause",
        "shared_with",
        explained=pl.when(cause.is_in(HARMLESS))
        .then(True)
        .when(cause.is_not_null() | explained | (pl.col("size") >= usual))
        .then(explained),
        max_error=pl.when(explained).then("max_error"),
    )
    expected = rows["advantage"]
    if search and search.excused:
        expected = expected.clone().scatter(list(search.excused), list(search.excused.values()))
    return expected, verdicts


def _find_usual_size(sizes: pl.Series) -> int:
    counts = sizes.value_counts(name="n").sort(pl.col("size") * pl.col("n"), "n", "size")
    return int(counts["size"][-1])


class _Search:
    """Tries each cause in turn on the `odd` groups, which the estimator does not explain.

    `causes` gets each group's cause and the groups that it shared a baseline with. `excused` gets
    the corrected expected advantage of each row in a group with a harmless cause.
    """

    def __init__(self, rows: pl.DataFrame, fit: Fit, odd: pl.DataFrame, usual: int) -> None:
        self.rows, self.fit, self.usual = rows.select(_COLUMNS), fit, usual
        self.causes: dict[int, tuple[str, list[int]]] = {}
        self.excused: dict[int, float | None] = {}
        near = rows.with_row_index("_i").filter(
            pl.col("step_number").is_in(odd["step_number"].implode())
        )
        self.members, self.steps = (
            _list_members(near, "group_number"),
            _list_members(near, "step_number"),
        )
        self.step_of: dict[int, int] = dict(odd.select("group_number", "step_number").iter_rows())
        self.group_of = rows["group_number"].to_list()
        self.logged = rows["logged_advantage"].to_list()
        self.rewards, self.expected = rows["reward"].to_list(), rows["advantage"].to_list()
        self._try_harmless(rows["_excusable"].to_list())
        self.step_of = {
            g: self.step_of[g] for g in odd.filter(~pl.col("explained"))["group_number"]
        }
        turns = rows["n_turns"].fill_null(1).clip(1, 200).to_list()
        weighted = {g: tuple(i for i in m for _ in range(turns[i])) for g, m in self._list_open()}
        self._try_cause("turn-weighted", (m for g, m in weighted.items() if m != self.members[g]))
        self._try_whole_steps(rows["position"].to_list(), turns)
        self._try_cause("merged", _limit_to_budget(self._guess_unions()))
        self._try_detached()
        self._try_split()

    def _list_open(self) -> list[tuple[int, Members]]:
        """The groups that have no cause yet."""
        return [(g, self.members[g]) for g in self.step_of if g not in self.causes]

    def _list_open_by_step(self) -> dict[int, list[int]]:
        steps = defaultdict(list)
        for g, _ in self._list_open():
            steps[self.step_of[g]].append(g)
        return steps

    def _keep_fitting(self, guesses: Iterable[Members]) -> dict[Members, list[float | None]]:
        """The guesses that reproduce the log, with their advantages."""
        unique = list(filter(None, dict.fromkeys(guesses)))
        if not unique:
            return {}
        numbers = pl.Series([n for n, guess in enumerate(unique) for _ in guess])
        frame = self.rows[[i for guess in unique for i in guess]].with_columns(_c=numbers)
        good = (
            compare_advantages(frame.lazy(), self.fit, "_c")
            .group_by("_c", maintain_order=True)
            .agg("advantage", fits=pl.col("_fits").all() & (pl.col("_fits").count() > 0))
            .filter("fits")
            .collect()
        )
        return {unique[n]: values for n, values, _ in good.iter_rows()}

    def _try_cause(self, cause: str, guesses: Iterable[Members]) -> None:
        for guess in self._keep_fitting(guesses):
            groups = list(dict.fromkeys(self.group_of[i] for i in guess))
            for g in self.step_of.keys() & groups:
                self.causes.setdefault(g, (cause, [o for o in groups if o != g][:8]))

    def _try_harmless(self, excusable: list[bool]) -> None:
        kept = {g: tuple(i for i in m if not excusable[i]) for g, m in self._list_open()}
        draws = {
            g: [m[n : n + self.usual] for n in range(0, len(m), self.usual)]
            for g, m in self._list_open()
            if len(m) > self.usual > 1 and len(m) % self.usual == 0
        }
        fitting = self._keep_fitting(
            [*kept.values(), *(d for parts in draws.values() for d in parts)]
        )
        for g, members in self._list_open():
            for cause, parts in (("left-out", [kept[g]]), ("drawn-twice", draws.get(g))):
                if parts and all(part in fitting for part in parts):
                    self.causes[g] = (cause, [])
                    self.excused |= dict.fromkeys(members)
                    for part in parts:
                        self.excused |= zip(part, fitting[part], strict=True)

    def _try_whole_steps(self, positions: list[int], turns: list[int]) -> None:
        steps = [self.steps[b] for b in self._list_open_by_step()]
        several = [m for m in steps if len({self.group_of[i] for i in m}) > 2]
        self._try_cause("batch", several)
        # A trainer that treats each turn as a sample takes the batch's mean over turns.
        by_turn = [tuple(i for i in m for _ in range(turns[i])) for m in several]
        for members in filter(self._is_centered_on_batch, dict.fromkeys(several + by_turn)):
            for g in self.step_of.keys() & {self.group_of[i] for i in members}:
                self.causes.setdefault(g, ("batch", []))
        blocks = defaultdict(list)
        for n, members in enumerate(steps):
            for i in members:
                blocks[n, positions[i] // self.usual].append(i)
        mixed = (tuple(m) for m in blocks.values() if len({self.group_of[i] for i in m}) > 1)
        self._try_cause("blocks", mixed)

    def _is_centered_on_batch(self, members: Members) -> bool:
        """Whether the advantages are the rewards minus the step's mean, on any scale."""
        pairs = [(self.rewards[i], self.logged[i]) for i in members]
        if any(None in pair for pair in pairs):
            return False
        mean = sum(reward for reward, _ in pairs) / len(pairs)
        far, top = max(pairs, key=lambda pair: abs(pair[0] - mean))
        slope = top / (far - mean) if far != mean else 0
        return slope > 0 and all(abs(a - slope * (r - mean)) < 1e-3 * abs(top) for r, a in pairs)

    def _guess_unions(self) -> Iterator[Members]:
        """Guess merged groups: neighbors first, then any pair, all that are left, and triples."""
        steps = list(self._list_open_by_step().values())
        choices: list[Iterable[Sequence[int]]] = [pairwise(s) for s in steps]
        choices += [islice(combinations(s, 2), _MOST_TRIES) for s in steps]
        choices += [[s] for s in steps if len(s) > 2]
        choices += [combinations(s, 3) for s in steps if len(s) <= 12]
        for groups in (groups for choice in choices for groups in choice):
            yield tuple(i for g in groups for i in self.members[g])

    def _try_detached(self) -> None:
        """Find the right advantages on the wrong rows, or advantages that suit other rewards."""
        for groups in self._list_open_by_step().values():
            for suspects in [*([g] for g in groups), groups]:
                rows = [i for g in suspects for i in self.members[g]]
                if _are_same_values(
                    [self.logged[i] for i in rows], [self.expected[i] for i in rows]
                ):
                    self.causes |= dict.fromkeys(suspects, ("detached", []))
        values = sorted({r for r in self.rewards if r is not None and r == r})
        if len(values) == 2 and (remaining := self._list_open()):
            # With only two reward values, an advantage's sign shows which one the trainer saw.
            signs = pl.when(pl.col("logged_advantage") > 0).then(values[1]).otherwise(values[0])
            logged, self.rows = self.rows, self.rows.with_columns(reward=signs)
            self._try_cause("detached", (m for _, m in remaining if any(self.logged[i] for i in m)))
            self.rows = logged

    def _try_split(self) -> None:
        alone = self._keep_fitting((i,) for _, members in self._list_open() for i in members)
        guesses = (
            part
            for _, m in self._list_open()
            if any((i,) not in alone for i in m)
            for part in _list_subsets(m)
        )
        parts = defaultdict(list)
        for part in [*self._keep_fitting(_limit_to_budget(guesses)), *alone]:
            parts[self.group_of[part[0]]].append(frozenset(part))
        for g, members in self._list_open():
            if len(members) > 1 and _can_cover(
                frozenset(members), parts[g], iter(range(_MOST_TRIES))
            ):
                self.causes[g] = ("split", [])


def _list_members(rows: pl.DataFrame, key: str) -> dict[int, Members]:
    lists = rows.group_by(key, maintain_order=True).agg("_i")
    return {name: tuple(members) for name, members in lists.iter_rows()}


def _limit_to_budget(guesses: Iterable[Members]) -> Iterator[Members]:
    spent = 0
    for guess in guesses:
        if (spent := spent + len(guess)) > _BUDGET:
            return
        yield guess


def _list_subsets(members: Members) -> Iterator[Members]:
    """Subsets to try: all for a small group, and regular patterns for a large one."""
    n = len(members)
    if n <= 8:
        yield from (part for size in range(2, n) for part in combinations(members, size))
    elif n <= 64:
        yield from (members[a:b] for a in range(n) for b in range(a + 2, n + 1) if b - a < n)
        yield from (members[a::stride] for stride in (2, 4) for a in range(stride))
        yield from (members[:a] + members[a + 1 :] for a in range(n))


def _can_cover(left: frozenset[int], parts: list[frozenset[int]], tries: Iterator[int]) -> bool:
    """Whether some disjoint parts add up to exactly `left`. Each attempt uses one of `tries`."""
    if all(frozenset([i]) in parts for i in left):
        return True
    if next(tries, None) is None:
        return False
    first = min(left, key=lambda i: sum(i in part for part in parts))
    usable = [part for part in parts if part <= left]
    return any(_can_cover(left - p, usable, tries) for p in usable if first in p)


def _are_same_values(logged: list[float | None], expected: list[float | None]) -> bool:
    first, second = ([v for v in values if v is not None] for values in (logged, expected))
    if len(first) != len(second) or not first:
        return False
    tolerance = 1e-5 + 1e-3 * max(map(abs, second))
    return all(abs(a - b) <= tolerance for a, b in zip(sorted(first), sorted(second), strict=True))
