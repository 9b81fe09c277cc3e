"""Seeded synthetic logs in three trainers' layouts."""

import json
import random
import re
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

GROUP = 8
_MARKUP = ["\n", "\n\n", "$x^2$", "\\frac{a}{b}", '"so"', "=", "12", "3.5", "**Note**", "\n- "]
_HABIT = " Wait, let me check that once more. "


class Prose:
    """Slices of one long text: a random walk over the word pairs of Python's own manual."""

    def __init__(self, rng: random.Random) -> None:
        words = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))
        following = defaultdict(list)
        for word, after in zip(words, [*words[1:], words[0]], strict=True):
            following[word].append(after)
        word, walk = words[0], []
        for _ in range(3_000_000):
            # Following at random would repeat the manual's phrases more than prose does.
            word = rng.choice(following[word] if rng.random() < 0.7 else words)
            walk.append(word if rng.random() < 0.95 else rng.choice(_MARKUP))
        walk[::2500] = ["≤"] * len(walk[::2500])  # about one response in four is not ASCII
        self.text, self.rng = " ".join(walk), rng

    def take(self, low: int, high: int) -> str:
        start = self.rng.randrange(len(self.text) - high)
        return self.text[start : start + self.rng.randint(low, high)]


def verl(folder: Path, size: int) -> None:
    """About 5 MB a step: 128 prompts by 8 responses, shuffled as verl leaves them.

    Each response ends on a boxed answer. A habit that helps to get it right spreads over the steps.
    """
    rng = random.Random(1)
    prose, steps = Prose(rng), max(1, size // 4_900_000)
    for step in range(1, 1 + steps):
        rows = []
        for _ in range(128):
            prompt, answer, rate = prose.take(300, 900), rng.randrange(999), 0.8 * rng.random()
            for _ in range(GROUP):
                checks = rng.random() < 0.2 + 0.5 * step / steps
                score = float(rng.random() < rate + 0.2 * checks)
                said = answer if score else answer + rng.randint(1, 9)
                output = f"{prose.take(1000, 7000)}{_HABIT * checks}\nSo it is \\boxed{{{said}}}."
                row = {"input": prompt, "output": output, "gts": str(answer)}
                rows.append(row | {"score": score, "step": step, "acc": score})
        rng.shuffle(rows)
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (folder / f"{step}.jsonl").write_text("".join(lines), encoding="utf-8")


def agent_lightning(folder: Path, size: int) -> None:
    """One file of raw events: 2 to 6 calls a rollout, 5% retried and 2% without valid IDs."""
    rng, numbers = random.Random(0), np.random.default_rng(0)
    prose, rollout = Prose(rng), 0

    def tokens(low: int, high: int) -> list[int]:
        return numbers.integers(0, 150_000, rng.randint(low, high)).tolist()

    with (folder / "events.jsonl").open("w") as file:

        def emit(kind: str, data: dict[str, object]) -> None:
            names = {
                "rollout_id": f"{rollout:032x}",
                "attempt_id": "0",
                "timestamp": 1.8e9 + rollout,
            }
            file.write(json.dumps({"event_type": kind, **names, "data": data}) + "\n")

        while file.tell() < size:
            rollout, history = rollout + 1, tokens(500, 1200)
            for _ in range(rng.randint(2, 6)):
                for _ in range(1 + (rng.random() < 0.05)):
                    answer = tokens(100, 400)
                    prompt = rng.choice([None, [], [1.5]]) if rng.random() < 0.02 else history
                    message = {"role": "assistant", "content": prose.take(100, 300)}
                    choice = {"token_ids": answer, "message": message, "finish_reason": "stop"}
                    data = {
                        "request": {
                            "messages": [{"role": "user", "content": prose.take(100, 300)}]
                        },
                        "response": {"prompt_token_ids": prompt, "choices": [choice]},
                        "server": {"model": "policy", "version": 0},
                    }
                    emit("model_request", data | {"http_status": 200, "status": "ok"})
                history = history + answer + tokens(20, 200)
            emit("reward", {"value": float(rng.random() < 0.5)})


def nemo_rl(folder: Path, size: int) -> None:
    """Steps of 32 prompts by 8 responses, padded to 2,048 tokens, under NeMo RL's estimator."""
    rng, numbers = random.Random(0), np.random.default_rng(0)
    prose, width, step, written = Prose(rng), 2048, 0, 0
    while written < size:
        step, lines = step + 1, []
        for _ in range(32):
            prompt, question = (
                numbers.integers(1, 150_000, rng.randint(100, 400)),
                prose.take(300, 900),
            )
            rewards = (numbers.random(GROUP) < rng.random()).astype(float)
            for n, reward in enumerate(rewards):
                others = np.delete(rewards, n)
                spread = others.std(ddof=1)
                advantage = np.float32((reward - others.mean()) / (spread + 1e-6 if spread else 1))
                answer = numbers.integers(1, 150_000, rng.randint(200, width - len(prompt)))
                margins = (len(prompt), width - len(prompt) - len(answer))
                sampled = -numbers.exponential(0.5, len(answer)).astype(np.float32)
                trained = sampled + numbers.normal(0, 0.01, len(answer)).astype(np.float32)
                # The trainer scores the prompt and the padding too.
                asked, padding = (-numbers.exponential(2, n).astype(np.float32) for n in margins)
                row = {
                    "content": [question, prose.take(len(answer), 3 * len(answer)), ""],
                    "rewards": reward,
                    "input_lengths": len(prompt) + len(answer),
                    "token_ids": np.pad(np.concatenate([prompt, answer]), (0, margins[1])).tolist(),
                    "token_loss_mask": np.pad(np.ones(len(answer), int), margins).tolist(),
                    "sample_loss_mask": 1.0,
                    "advantages": [float(advantage)] * width,
                    "generation_logprobs": np.pad(sampled, margins).tolist(),
                    "prev_logprobs": np.concatenate([[0], asked[1:], trained, padding]).tolist(),
                }
                lines.append(
                    json.dumps({k: [v] for k, v in row.items()} | {"idx": len(lines)}) + "\n"
                )
        written += (folder / f"train_data_step{step}.jsonl").write_text("".join(lines))


def stored(folder: Path, size: int) -> None:
    """A narrow Parquet table of one rollout per 100 bytes of `size`: 10 million for 1 GB."""
    import polars as pl

    row = np.arange(size // 100)
    rewards = np.random.default_rng(0).random(len(row)).round(1)
    pl.DataFrame({"row": row, "reward": rewards}).select(
        run_id=pl.lit("run"),
        split=pl.lit("train"),
        step=pl.col("row") // 8192,
        group_id=pl.format("prompt-{}", pl.col("row") // GROUP % 50_000),
        rollout_id=pl.col("row").cast(pl.String),
        reward="reward",
    ).write_parquet(folder / "rollouts.parquet")


def many_texts(folder: Path, size: int) -> None:
    """A Parquet table for each step, with one rollout per 1,000 characters of `size`."""
    import polars as pl

    rng = random.Random(2)
    prose, steps = Prose(rng), max(1, size // 8_000_000)
    for step in range(1, 1 + steps):
        rows = []
        for group in range(1000):
            prompt, answer, rate = prose.take(100, 200), rng.randrange(999), rng.random()
            for _ in range(GROUP):
                reward = float(rng.random() < rate)
                said = answer if reward else answer + 1
                response = f"{prose.take(400, 1300)}\nSo it is \\boxed{{{said}}}."
                rows.append((step, f"g{group}", prompt, response, str(answer), reward))
        names = ["step", "group_id", "prompt", "response", "reference", "reward"]
        pl.DataFrame(rows, names, orient="row").write_parquet(folder / f"{step}.parquet")
