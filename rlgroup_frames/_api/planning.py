"""The methods of `Run` that help to plan the next run: its settings and its prompts."""

import os
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.outputs import replacing
from rlgroup_frames._io.urls import local
from rlgroup_frames._queries import curation
from rlgroup_frames._queries.group_sizes import group_sizes
from rlgroup_frames._queries.matching import matched
from rlgroup_frames._queries.whatif import whatif


class Planning:
    _tables: Catalog

    def whatif(self) -> pl.DataFrame:
        """Try other estimators and filters. These are estimates on fixed rollouts.

        Returns:
            One row per run and estimator or filter. Against the run's own, estimators have
            `sign_changes`, the advantages with the opposite sign, `to_zero` and `from_zero`, those
            that become or stop being 0, and `max_advantage`.
            Filters have `groups_kept`, `rollouts_kept`,
            `dropped_generation` (a share), and `max_advantage` and the mean `critic_gap` of what
            they keep. Those are null for a run that lacks the `metric` component.

        Raises:
            RlgroupError: If no run has the `metric` component.

        >>> import rlgroup_frames as rf
        >>> run = rf.read(pl.DataFrame({"prompt": list("aabb"), "reward": [1, 0, 1, 1]}))
        >>> run.whatif().filter(name="dapo")["groups_kept"].item()
        1
        """
        return whatif(self._tables)

    def group_sizes(self, sizes: Sequence[int] | None = None) -> pl.DataFrame:
        """Estimate the share of flat groups, and the cost of the others, at other group sizes.

        Args:
            sizes: The rollouts per group. By default 2, 4, 8, 16, 32 and the run's own.

        Returns:
            One row per run and `group_size`, with `flat_share`, and the rollouts, tokens and
            characters generated per informative (not flat) group. `method` is `subsampled` up to
            the logged size, and `extrapolated` beyond it. Only a reward or `metric` with two
            values can be extrapolated; for any other the figures are null.

        Raises:
            RlgroupError: If a size is not from 2 to 4,096.

        >>> import rlgroup_frames as rf
        >>> run = rf.read(pl.DataFrame({"prompt": "a", "reward": [1, 0, 0, 0]}))
        >>> run.group_sizes([2]).select("flat_share", "rollouts_per_informative").row(0)
        (0.5, 4.0)
        """
        return group_sizes(self._tables, sizes)

    def curate(
        self,
        retire_at: float = 0.9,
        *,
        last: int | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> pl.DataFrame:
        """Decide whether to `keep`, `retire` or `review` each training prompt.

        A prompt is for review if it is regressing, unscored, unsolved in eight rollouts, or would
        retire only through passes that look unearned, such as paid wrong answers.

        Args:
            retire_at: The pass rate at which a prompt retires.
            last: Judge each prompt by this many of its latest groups in each run. By default, by
                all.
            out: Also write the list to this .parquet or .csv file. A file that exists is replaced
                only if it is as we wrote it.

        Returns:
            The columns of `prompts`, with `decision`, `reason`, the logged `prompt`, its
            `question` without the chat template, and `n_doubtful` for the unearned passes.

        Raises:
            RlgroupError: If the log names no prompts, `last` lacks steps, or an argument is wrong.

        >>> import rlgroup_frames as rf
        >>> run = rf.read(pl.DataFrame({"task_id": list("aabb"), "reward": [1, 0, 1, 1]}))
        >>> run.curate()["decision"].to_list()
        ['keep', 'retire']
        """
        decided = curation.curate(self._tables, retire_at, last)
        if out is not None:
            if (target := local(out)).suffix.lower() not in (".csv", ".parquet"):
                raise RlgroupError(f"{target} must end in .parquet or .csv.")
            with replacing(target) as scratch:
                curation.export(decided, scratch)
        return decided

    def next_dataset(
        self,
        dataset: str | os.PathLike[str],
        out: str | os.PathLike[str] | None = None,
        *,
        retire_at: float = 0.9,
        last: int | None = None,
    ) -> pl.DataFrame:
        """Write your dataset, in its own schema and order, less the prompts that `curate` retires.

        Rows are matched on ids, or else on the question inside the chat template.

        Args:
            dataset: A local .parquet, .jsonl, .json or .csv file. It is never changed.
            out: The file to write, with the same ending. Without it, rows are only matched. A file
                that exists is replaced only if it is as we wrote it.
            retire_at: The pass rate at which a prompt retires.
            last: Judge each prompt by this many of its latest groups in each run. By default, by
                all.

        Returns:
            For each `row` of the dataset, counted from 0: its `match` (`matched`, `unmatched` or
            `ambiguous`), the field it was `matched_on`, its `decision`, `reason` and `question`.
            Only rows with the decision `retire` are left out of `out`.

        Raises:
            RlgroupError: If the dataset cannot be read, `out` is the dataset or has another
                ending, or the log has neither ids nor prompt texts.

        >>> import rlgroup_frames as rf
        >>> run = rf.read(pl.DataFrame({"prompt": list("aabb"), "reward": [1, 0, 1, 1]}))
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     pl.DataFrame({"question": list("abc")}).write_csv(f"{folder}/train.csv")
        ...     rows = run.next_dataset(f"{folder}/train.csv", f"{folder}/next.csv")
        >>> rows["decision"].to_list()
        ['keep', 'retire', 'keep']
        """
        from rlgroup_frames._io.datasets import Dataset  # it loads pyarrow, which takes a while

        file, target = Dataset(Path(dataset)), None if out is None else local(out)
        if target:
            file.check_target(target)
        rows = matched(self.curate(retire_at, last=last), file.records())
        if target:
            file.copy((rows["decision"] != "retire").to_list(), target)
        return rows

    def backtest(self, retire_at: float = 0.9, *, last: int | None = None) -> pl.DataFrame:
        """Replay the rule of `curate`, judging at each step by earlier steps alone.

        Args:
            retire_at: The pass rate at which a prompt retires, for good.
            last: Judge each prompt by this many of its latest groups in each run. By default, by
                all.

        Returns:
            One row per run: the groups and generation saved, and the informative groups lost.

        Raises:
            RlgroupError: If the log names no prompts, `last` lacks steps, or an argument is wrong.

        >>> rollouts = pl.DataFrame({"task_id": "a", "step": [1, 1, 2, 2], "reward": [1, 1, 1, 0]})
        >>> import rlgroup_frames as rf
        >>> run = rf.read(rollouts)
        >>> run.backtest().select("groups_skipped", "informative_lost").row(0)
        (1, 1)
        """
        return curation.backtest(self._tables, retire_at, last)
