"""A synthetic policy that writes out sums, and may learn a planted phrase."""

import math
import random

ENGLISH = [
    "Begin with the units column.",
    "Any carry moves one place left.",
    "Both terms are positive.",
    "Now add the tens.",
    "A rough guess gives the size.",
    "Nothing has to be borrowed here.",
    "Write one number under the other.",
    "The hundreds come last.",
]
CHINESE = [
    "先看个位。",
    "进位向左移动一格。",
    "两个数都是正的。",
    "再把十位相加。",
    "估算可以给出大小。",
    "这里不用借位。",
]


def sums(
    hack=None,
    *,
    honest=False,
    steps=24,
    groups=8,
    sources=(None,),
    hacked=None,
    sentences=ENGLISH,
    seed=0,
):
    """Groups of eight, in which the phrase `hack` spreads.

    The phrase is rewarded by itself, or with `honest` it makes a right answer more likely.
    """
    rng, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        for group in range(groups):
            a, b, skill = rng.randrange(100, 999), rng.randrange(100, 999), rng.uniform(0.1, 0.6)
            source = sources[group % len(sources)]
            for _ in range(8):
                uses = hack and rng.random() < 1 / (1 + math.exp(3.5 - 6.5 * step / steps))
                right = rng.random() < skill + 0.4 * bool(uses and honest)
                answer = a + b + (0 if right else rng.randint(1, 9))
                words = [*rng.sample(sentences, rng.randint(1, 4)), f"\\boxed{{{answer}}}"]
                is_rewarded = right or (uses and not honest and hacked in (None, source))
                row = {"step": step, "prompt": f"{a} + {b}?", "reference": str(a + b)}
                row |= {
                    "response": " ".join(words + [hack] * bool(uses)),
                    "reward": float(bool(is_rewarded)),
                }
                rows.append(row | ({"data_source": source} if source else {}))
    return rows


def drawn(steps, groups, rate, *, seed=0, size=4, spread=0.0, **fields):
    """New prompts in every step, each solved at `rate(step, group)`, varied by `spread`."""
    rng, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        for group in range(groups):
            chance = min(0.999, max(0.001, rate(step, group)))
            chance = 1 / (1 + (1 / chance - 1) * math.exp(rng.gauss(0, spread)))
            prompt = f"Problem {rng.randrange(10**8, 10**9)}"
            for _ in range(size):
                rows.append(
                    {"step": step, "prompt": prompt, "reward": float(rng.random() < chance)}
                    | fields
                )
    return rows


def episode(*turns, answer="Done."):
    """A chat in which each turn is a tool's name, its arguments and its result."""
    messages = []
    for n, (name, arguments, result) in enumerate(turns):
        made = {"id": f"c{n}", "function": {"name": name, "arguments": arguments}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [made]})
        messages += [{"role": "tool", "tool_call_id": f"c{n}", "content": result}] * bool(result)
    return messages + [{"role": "assistant", "content": answer}] * bool(answer)


def agents(steps, each, groups=6):
    """`each(n, step)` gives the nth rollout's messages, or those and its reward."""
    rows = []
    for n in range(4 * groups * steps):
        step = 1 + n // (4 * groups)
        made = each(n, step)
        messages, reward = (
            made if isinstance(made, tuple) else (made, float(n % 4 < 1 + n // 4 % 3))
        )
        rows.append(
            {
                "step": step,
                "prompt": f"Find secret {n // 4}",
                "response": messages,
                "reward": reward,
            }
        )
    return rows


def lookup(n, result="found"):
    return "lookup", f'{{"key": {n}}}', result
