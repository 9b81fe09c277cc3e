"""What a user would write. Run as `baselines.py NAME FOLDER`; each prints its answer as JSON."""

import json
import sys
from collections import defaultdict
from pathlib import Path


def json_dedup(folder):
    last, keyless = set(), 0
    with (folder / "events.jsonl").open() as file:
        for line in file:
            event = json.loads(line)
            if event["event_type"] == "model_request":
                ids = event["data"]["response"]["prompt_token_ids"]
                if isinstance(ids, list) and ids and all(type(n) is int for n in ids):
                    last.add((event["rollout_id"], event["attempt_id"], hash(tuple(ids))))
                else:
                    keyless += 1
    return [len(last) + keyless]


def duckdb_dedup(folder):
    import duckdb

    query = r"""
        with calls as (
            select rollout_id, attempt_id, (data -> '$.response.prompt_token_ids')::varchar as ids
            from read_ndjson($1, columns = {
                event_type: 'varchar', rollout_id: 'varchar', attempt_id: 'varchar', data: 'json'})
            where event_type = 'model_request'),
        keyed as (
            select rollout_id, attempt_id,
                if(regexp_full_match(ids, '\[\d+(,\d+)*\]'), md5(ids), null) as key from calls)
        select count(distinct (rollout_id, attempt_id, key)) filter (key is not null)
            + count(*) filter (key is null) from keyed"""
    return duckdb.execute(query, [str(folder / "events.jsonl")]).fetchall()[0]


def pandas_text(folder):
    import pandas as pd

    frame = pd.concat(pd.read_json(path, lines=True) for path in folder.glob("*.jsonl"))
    groups = frame.groupby(["step", "input"])["score"].agg(["mean", "std", "min", "max"])
    return [len(groups), groups["mean"].sum()]


def pandas_table(folder):
    import pandas as pd

    frame = pd.read_parquet(folder / "rollouts.parquet")
    groups = frame.groupby(["step", "group_id"])["reward"].agg(["mean", "std", "min", "max"])
    return [len(groups), groups["mean"].sum()]


def duckdb_text(folder):
    import duckdb

    query = """
        select count(*), sum(m)
        from (
            select avg(score) m
            from read_ndjson($1, columns = {
                input: 'varchar', output: 'varchar', score: 'double', step: 'int'})
            group by step, input)"""
    return duckdb.execute(query, [str(folder / "*.jsonl")]).fetchall()[0]


def duckdb_search(folder):
    """The bare scan behind a search, timed without Python's start-up."""
    import time

    import duckdb

    query = """select count(*) from read_parquet($1)
        where regexp_matches(prompt, $2) or regexp_matches(response, $2)"""
    start = time.perf_counter()
    found = duckdb.execute(query, [str(folder / "*.parquet"), f"(?i){sys.argv[3]}"]).fetchall()
    return [found[0][0], time.perf_counter() - start]


def json_nemo(folder):
    groups = defaultdict(list)
    for path in folder.glob("*.jsonl"):
        with path.open() as file:
            for line in file:
                row = json.loads(line)
                prompt = row["token_ids"][0][: row["token_loss_mask"][0].index(1)]
                groups[path.name, tuple(prompt)].append(row["rewards"][0])
    return [len(groups), sum(sum(rewards) / len(rewards) for rewards in groups.values())]


def pandas_stored(folder):
    import pandas as pd

    frame = pd.read_parquet(folder / "rollouts.parquet")
    rewards = frame.groupby(["run_id", "split", "step", "group_id"])["reward"]
    groups = rewards.agg(["size", "count", "mean", "std", "min", "max"])
    spread = rewards.transform("std") + 1e-6
    frame["advantage"] = (frame["reward"] - rewards.transform("mean")) / spread
    return [len(groups), frame["advantage"].abs().sum()]


def ours_stored(folder):
    import polars as pl

    import rlgroup_frames as rf

    rollouts = pl.scan_parquet(folder / "rollouts.parquet")
    groups, rows = rf.group_stats(rollouts).collect(), rf.advantages(rollouts).collect()
    return [len(groups), rows["advantage"].abs().sum()]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
