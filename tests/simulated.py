"""Seeded, synthetic runs in which nothing is wrong, in five log formats."""

import math
import random
import statistics
import struct

import oracle
import polars as pl
from logs import call, reward, write

FORMATS = ["table", "verl", "trl", "nemo", "agent"]
ESTIMATORS = [
    oracle.grpo,
    lambda rewards: oracle.grpo(rewards, 1e-4),
    lambda rewards: [r - statistics.mean(rewards) for r in rewards],
]


def single(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def episodes(rng):
    """Groups of episodes from a policy that slowly learns tasks of varied difficulty."""
    size, per_step = rng.choice([2, 3, 4, 5, 8, 16]), rng.choice([4, 8, 16])
    continuous, most_turns = rng.random() < 0.4, rng.choice([1, 1, 3, 6])
    interval, skill = rng.choice([1, 1, 1, 5]), rng.gauss(0, 1)
    tasks = [
        (n, rng.gauss(0, 1.5), rng.lognormvariate(3.5, 0.4)) for n in range(rng.choice([30, 300]))
    ]
    for step in range(1, rng.randint(3, 14)):
        for task, difficulty, length in rng.sample(tasks, per_step):
            rate = 1 / (1 + math.exp(difficulty - skill - 0.05 * step))
            group = []
            for _ in range(size):
                score = rng.gauss(rate, 0.2) if continuous else float(rng.random() < rate)
                tokens = 1 + int(length * rng.lognormvariate(0 if score >= 1 else 0.2, 0.4))
                text = " ".join(str(rng.randrange(10**4)) for _ in range(tokens))
                group.append(
                    {
                        "reward": single(score),
                        "tokens": tokens,
                        "text": text,
                        "cut": rng.random() < 0.05,
                    }
                    | {"turns": rng.randint(1, most_turns)}
                )
            yield step * interval, task, group


def healthy_run(folder, seed):
    rng, kind = random.Random(seed), FORMATS[seed % len(FORMATS)]
    estimator, steps = rng.choice(ESTIMATORS), {}
    for step, task, group in episodes(rng):
        rewards = [episode["reward"] for episode in group]
        rule = {"trl": ESTIMATORS[1], "nemo": oracle.grpo}.get(kind, estimator)
        for n, (episode, value) in enumerate(zip(group, rule(rewards), strict=True)):
            episode |= {
                "step": step,
                "task": task,
                "advantage": single(value),
                "id": f"{step}-{task}-{n}",
            }
            steps.setdefault(step, []).extend(globals()[f"as_{kind}"](episode, rng))
    for step, rows in steps.items():
        if kind == "trl":
            (folder / "completions").mkdir(parents=True, exist_ok=True)
            pl.DataFrame(rows).write_parquet(folder / f"completions/completions_{step:05}.parquet")
            continue
        if kind == "verl":
            rng.shuffle(rows)
        write(
            folder / (f"train_data_step{step}.jsonl" if kind == "nemo" else f"{step}.jsonl"), rows
        )
    return folder


def as_table(e, rng):
    row = {"step": e["step"], "group_id": e["task"], "task_id": e["task"], "rollout_id": e["id"]}
    row |= {"prompt": f"Task {e['task']}", "reward": e["reward"], "advantage": e["advantage"]}
    row |= {"status": "ok", "finish_reason": "length" if e["cut"] else "stop"}
    row |= {"policy_version": e["step"] - rng.randint(0, 1), "response_tokens": e["tokens"]}
    return [row | {"turn": turn, "response": f"{turn}: {e['text']}"} for turn in range(e["turns"])]


def as_verl(e, rng):
    row = {"input": f"Task {e['task']}", "output": e["text"], "gts": str(e["task"] % 7)}
    return [row | {"score": e["reward"], "step": e["step"], "acc": e["reward"]}]


def as_trl(e, rng):
    row = {"step": e["step"], "prompt": f"Task {e['task']}", "completion": e["text"]}
    return [row | {"task_reward": e["reward"], "advantage": e["advantage"]}]


def as_nemo(e, rng):
    ids, mask = [1, 10 + e["task"], 5], [0, 0, 0]
    for _ in range(e["turns"]):
        ids += [rng.randrange(9999) for _ in range(e["tokens"] + 2)]
        mask += [1] * e["tokens"] + [0, 0]
    sampled = [-rng.expovariate(2) * bit for bit in mask]
    row = {
        "content": [f"Task {e['task']}", *[e["text"], "ok"] * e["turns"]],
        "rewards": e["reward"],
    }
    row |= {"token_ids": ids, "token_loss_mask": mask, "advantages": [e["advantage"]] * len(ids)}
    row |= {
        "generation_logprobs": sampled,
        "prev_logprobs": [p + rng.gauss(0, 0.02) for p in sampled],
    }
    return [{name: [value] for name, value in (row | {"sample_loss_mask": 1.0}).items()}]


def as_agent(e, rng):
    history, events = [1, 10 + e["task"]], []
    for _ in range(e["turns"]):
        if rng.random() < 0.05:
            events.append(call(None, [], e["id"], status="error", http_status=503))
        answer = [rng.randrange(9999) for _ in range(e["tokens"])]
        events.append(call(history, answer, e["id"], usage=len(answer)))
        history = [*history, *answer, 3, 4]
    rollout = {"rollout_id": e["id"], "input": {"data_id": e["task"]}, "is_train": True}
    rollout |= {
        "metadata": {"step": e["step"], "group_id": e["task"]},
        "status": {"state": "succeeded"},
    }
    return [{"rollout": rollout, "events": [*events, reward(e["reward"], e["id"])]}]
