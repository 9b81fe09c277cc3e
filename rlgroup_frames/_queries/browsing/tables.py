"""The viewer's tables of tools, behaviors and reward factors."""

import polars as pl

from rlgroup_frames._queries.browsing.snapshot import Snapshot


def list_tools(snapshot: Snapshot) -> pl.DataFrame:
    """Errors that differ only in their numbers count as one kind, and one is quoted as it was."""
    return snapshot.fetch(
        """
        with uses as (
            select run_id, tool, count(*) as n_calls, count(*) filter (is_error) as n_errors,
                avg(is_error::int) as error_rate,
                count(distinct (rollout_id, source_file, source_line)) as n_rollouts
            from tool_calls where tool is not null group by all),
        kinds as (
            select run_id, tool, min(error) as error, count(*) as n_alike from tool_calls
            where error is not null
            group by run_id, tool, regexp_replace(error, '[0-9]+', 'N', 'g')
            qualify row_number() over (
                partition by run_id, tool order by n_alike desc, min(error)) = 1)
        select uses.*, effect, z, error, n_alike
        from uses left join tools using (run_id, tool) left join kinds using (run_id, tool)
        order by run_id, uses.n_calls desc, tool"""
    )


def list_behaviors(snapshot: Snapshot) -> pl.DataFrame:
    return snapshot.fetch("from behaviors order by run_id, data_source nulls first, rank")


def list_factors(snapshot: Snapshot) -> pl.DataFrame:
    return snapshot.fetch(
        """from reward_factors
        order by run_id, data_source nulls first, target != 'reward', target,
            abs(effect) desc nulls last, name"""
    )
