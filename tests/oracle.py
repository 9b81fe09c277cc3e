"""The transforms in plain Python, written from their definitions."""

import json
import math
import statistics
from collections import defaultdict

STEP = ("run_id", "split", "step")


def nulls_first(key):
    return [(value is not None, value if value is not None else 0) for value in key]


def bucket(rows, key):
    buckets = defaultdict(list)
    for index, row in enumerate(rows):
        buckets[key(index, row)].append(row)
    return dict(sorted(buckets.items(), key=lambda item: nulls_first(item[0])))


def group_key(index, row):
    return (*(row[k] for k in STEP), row["group_id"], index if row["group_id"] is None else None)


def scores(rows):
    return [r["reward"] for r in rows if r["reward"] is not None and math.isfinite(r["reward"])]


def flat(low, high):
    return high - low <= 1e-6 * max(1, abs(low), abs(high))


def describe(rows):
    values = scores(rows)
    return {
        "n_rollouts": len(rows),
        "n_scored": len(values),
        "reward_mean": statistics.fmean(values) if values else None,
        "reward_std": statistics.stdev(values) if len(values) > 1 else None,
        "reward_min": min(values, default=None),
        "reward_max": max(values, default=None),
    }


def signal(values, run_values):
    if len(values) < 2:
        return "singleton" if values else "unscored"
    low, high = min(run_values), max(run_values)
    if flat(low, high):
        low, high = min(low, 0), max(high, 1)
    if not flat(min(values), max(values)):
        return "mixed"
    if flat(low, min(values)):
        return "all_min"
    return "all_max" if flat(max(values), high) else "constant"


def group_stats(rows):
    return [
        dict(zip((*STEP, "group_id"), key, strict=False))
        | describe(members)
        | {"signal": signal(scores(members), scores(r for r in rows if r["run_id"] == key[0]))}
        for key, members in bucket(rows, group_key).items()
    ]


def step_stats(rows):
    result = []
    for key, members in bucket(rows, lambda _, r: tuple(r[k] for k in STEP)).items():
        signals = [g["signal"] for g in group_stats(rows) if tuple(g[k] for k in STEP) == key]
        names = ("mixed", "all_min", "all_max", "constant", "singleton", "unscored")
        result.append(
            dict(zip(STEP, key, strict=True))
            | {"n_groups": len(signals)}
            | describe(members)
            | {f"n_{name}": signals.count(name) for name in names}
            | {"flat_share": sum(s in names[1:4] for s in signals) / len(signals)}
        )
    return result


def pass_at_k(rows):
    result = []
    for key, members in bucket(rows, lambda _, r: tuple(r[k] for k in STEP)).items():
        groups = [scores(group) for group in bucket(members, group_key).values()]
        counts = [(len(g), sum(r >= 1 - 1e-6 for r in g)) for g in groups]
        for k in range(1, max(n for n, _ in counts) + 1):
            large = [(n, c) for n, c in counts if n >= k]
            at = [1 - math.comb(n - c, k) / math.comb(n, k) for n, c in large]
            hat = [math.comb(c, k) / math.comb(n, k) for n, c in large]
            result.append(
                dict(zip(STEP, key, strict=True))
                | {"k": k, "pass_at_k": statistics.fmean(at), "pass_hat_k": statistics.fmean(hat)}
                | {"n_groups": len(large), "n_too_small": len(counts) - len(large)}
            )
    return result


def token_key(text):
    try:
        ids = json.loads(text)
    except (TypeError, ValueError):
        return None
    valid = isinstance(ids, list) and ids and all(type(token) is int for token in ids)
    return tuple(ids) if valid else None


def triplets(rows):
    kept = []
    for calls in bucket(rows, lambda _, r: (r["rollout_id"], r["attempt_id"])).values():
        calls = sorted(calls, key=lambda call: call["seq"])
        keys = [token_key(call["prompt_token_ids"]) for call in calls]
        kept += [c for i, c in enumerate(calls) if keys[i] is None or keys[i] not in keys[i + 1 :]]
    return kept


def grpo(rewards, epsilon=1e-6):
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + epsilon) for reward in rewards]


def leave_one_out(rewards):
    """NeMo RL's default estimator."""
    result = []
    for index, reward in enumerate(rewards):
        others = rewards[:index] + rewards[index + 1 :]
        gap = reward - statistics.mean(others) if others else 0.0
        spread = statistics.stdev(others) if len(others) > 1 else 0.0
        result.append(gap / (spread + 1e-6) if spread > 0 else gap)
    return result


def mismatch(rollouts):
    """The statistics of one step. A rollout is a list of trainer − sampler log-probabilities."""
    gaps = [gap for own in rollouts for gap in own]
    weights = [min(math.exp(gap), 2) for gap in gaps]
    n = len(gaps)
    return {
        "n_rollouts": len(rollouts),
        "n_tokens": n,
        "k1": -sum(gaps) / n,
        "k3": sum(math.exp(gap) - 1 - gap for gap in gaps) / n,
        "mean_abs": sum(map(abs, gaps)) / n,
        "ess": (sum(weights) / n) ** 2 / (sum(weight**2 for weight in weights) / n),
        "masked_token_share": sum(not 0.5 <= math.exp(gap) <= 2 for gap in gaps) / n,
        "masked_sequence_share": sum(math.exp(sum(own)) > 3 for own in rollouts) / len(rollouts),
    }
