"""The methods of `Run` that help to plan the next run: its settings and its prompts."""

import os
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.outputs import replacing
from rlgroup_frames._io.urls import to_local_path
from rlgroup_frames._queries import curation
from rlgroup_frames._queries.group_sizes import group_sizes
from rlgroup_frames._queries.matching import match_dataset
from rlgroup_frames._queries.whatif import whatif


class Planning:
    _tables: Catalog

    def whatif(self) -> pl.DataFrame:
        """Estimate what other advantage estimators and group filters would do to these rollouts.

        The rollouts stay fixed, so this does not predict how training would go.

        Returns:
            One row per run and estimator or filter.

            An estimator is compared with the run's own. `sign_changes` counts the advantages that
            flip sign, `to_zero` those that become 0, and `from_zero` those that stop being 0.
            `max_advantage` is the largest absolute advantage.

            A filter has `groups_kept`, `rollouts_kept`, and `dropped_generation`, the share of
            generated text that it discards. `max_advantage` and `critic_gap` (the mean reward)
            cover the groups that it keeps. All are null if the run lacks the `metric` component.

        Raises:
            RlgroupError: If no run has the `metric` component.

        >>> import rlgroup_frames as rf
        >>> run = rf.read(pl.DataFrame({"prompt": list("aabb"), "reward": [1, 0, 1, 1]}))
        >>> run.whatif().filter(name="dapo")["groups_kept"].item()
        1
        """
        return whatif(self._tables)

    def group_sizes(self, sizes: Sequence[int] | None = None) -> pl.DataFrame:
        """Estimate how many groups would be flat (all rewards equal) at other group sizes.

        Sizes up to the logged one are subsampled from the logged groups. Larger sizes are
        extrapolated, which needs a reward or `metric` with only two values. Logged groups of two
        cannot show how many prompts are never solved, so extrapolating from them is less reliable.

        Args:
            sizes: The numbers of rollouts per group. By default 2, 4, 8, 16, 32 and the run's own.

        Returns:
            One row per run and `group_size`, with `flat_share` and `method` (`subsampled` or
            `extrapolated`). `rollouts_per_informative` is how many rollouts must be generated to
            get one mixed group, and there are similar columns for tokens and characters. A size
            that cannot be extrapolated has nulls.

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

        A prompt needs review if its pass rate is falling, it was never scored, or none of eight or
        more rollouts solved it. It also does if its right answers never pass, or if it reaches
        `retire_at` only through suspicious passes, such as wrong answers that were rewarded.

        Args:
            retire_at: Retire a prompt whose pass rate is at least this.
            last: How many of each prompt's latest groups to use, in each run. By default, all.
            out: Also write the result to this .parquet or .csv file. An existing file is replaced
                only if rlgroup wrote it and it is unchanged.

        Returns:
            One row per prompt: the columns of `prompts`, plus `decision`, `reason`, the logged
            `prompt`, its `question` without the chat template, and `n_doubtful`, the number of
            suspicious passes.

        Raises:
            RlgroupError: If the log does not identify prompts, `last` is given for a log without
                steps, or an argument is wrong.

        >>> import rlgroup_frames as rf
        >>> run = rf.read(pl.DataFrame({"task_id": list("aabb"), "reward": [1, 0, 1, 1]}))
        >>> run.curate()["decision"].to_list()
        ['keep', 'retire']
        """
        decided = curation.curate(self._tables, retire_at, last)
        if out is not None:
            if (target := to_local_path(out)).suffix.lower() not in (".csv", ".parquet"):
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
        """Copy your dataset without the prompts that `curate` retires.

        The copy has the same schema and row order. Rows are matched to logged prompts by id, or
        else by the question inside the chat template.

        Args:
            dataset: A local .parquet, .jsonl, .json or .csv file. It is never changed.
            out: The file to write, with the same extension. Without it, rows are only matched. An
                existing file is replaced only if rlgroup wrote it and it is unchanged.
            retire_at: Retire a prompt whose pass rate is at least this.
            last: How many of each prompt's latest groups to use, in each run. By default, all.

        Returns:
            One row per `row` of the dataset (from 0), with `match` (`matched`, `unmatched` or
            `ambiguous`), the field it was `matched_on`, `decision`, `reason` and `question`. Only
            rows whose decision is `retire` are left out of `out`.

        Raises:
            RlgroupError: If the dataset cannot be read, `out` is the dataset or has another
                extension, or the log has neither ids nor prompt text.

        >>> from tempfile import TemporaryDirectory
        >>> import rlgroup_frames as rf
        >>> run = rf.read(pl.DataFrame({"prompt": list("aabb"), "reward": [1, 0, 1, 1]}))
        >>> with TemporaryDirectory() as folder:
        ...     pl.DataFrame({"question": list("abc")}).write_csv(f"{folder}/train.csv")
        ...     rows = run.next_dataset(f"{folder}/train.csv", f"{folder}/next.csv")
        >>> rows["decision"].to_list()
        ['keep', 'retire', 'keep']
        """
        from rlgroup_frames._io.datasets import Dataset  # pyarrow is slow to import

        file, target = Dataset(Path(dataset)), None if out is None else to_local_path(out)
        if target:
            file.check_target(target)
        rows = match_dataset(self.curate(retire_at, last=last), file.records())
        if target:
            file.copy((rows["decision"] != "retire").to_list(), target)
        return rows

    def backtest(self, retire_at: float = 0.9, *, last: int | None = None) -> pl.DataFrame:
        """Estimate what retiring prompts during this run would have saved and lost.

        At each step, the rule of `curate` sees only earlier steps. A retired prompt stays retired.

        Args:
            retire_at: Retire a prompt whose pass rate is at least this.
            last: How many of each prompt's latest groups to use, in each run. By default, all.

        Returns:
            One row per run. `groups_skipped`, `rollouts_saved` and `generation_saved` (a share) are
            the savings. `informative_lost` counts the skipped groups that were mixed, and so would
            have given a gradient.

        Raises:
            RlgroupError: If the log does not identify prompts, `last` is given for a log without
                steps, or an argument is wrong.

        >>> import rlgroup_frames as rf
        >>> rollouts = pl.DataFrame({"task_id": "a", "step": [1, 1, 2, 2], "reward": [1, 1, 1, 0]})
        >>> rf.read(rollouts).backtest().select("groups_skipped", "informative_lost").row(0)
        (1, 1)
        """
        return curation.backtest(self._tables, retire_at, last)
