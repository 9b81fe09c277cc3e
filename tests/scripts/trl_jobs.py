"""Runs the named TRL jobs in the current folder, and saves what each trainer itself knew."""

import hashlib
import json
import os
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
import trl
from trl_hook import SETTINGS, brief, correct, make_model, make_sums, make_tokenizer

import rlgroup_frames as rf

torch.set_num_threads(1)
RANK = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    # The ranks meet through a file, so that nothing listens beyond the loopback address.
    meeting = Path("meeting").resolve().as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=RANK, world_size=2)
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
EVALUATING |= {"num_generations_eval": 2}


def roll_out(prompts, trainer):
    """An environment speaks the second token, and the sampler did not score the third."""
    ids = [[random.randrange(6, 16) for _ in range(3)] + [1] for _ in prompts]
    return {
        "prompt_ids": [[3, 6, 4, 7]] * len(prompts),
        "completion_ids": ids,
        "logprobs": [[-2.5, 0.0, None, -3.0]] * len(prompts),
        "env_mask": [[1, 0, 1, 1]] * len(prompts),
    }


def add_tool_calls(trainer):
    """A random model calls no tool, so the messages of TRL's tool loop are put in."""
    generate = trainer._generate
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    used = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": f"TOKEN is {os.environ['MY_API_KEY']}"},
    ]

    def generate_with_calls(prompts):
        made = list(generate(prompts))
        made[3] = [used + messages for messages in made[3]]
        return made

    trainer._generate = generate_with_calls


def train(name, out, kind="GRPO", resume=None, rollout_func=None, **settings):
    rewarded = []

    def sometimes(completions, completion_ids, log_extra, **_):
        rewarded.extend(messages[-1]["content"] for messages in completions)
        log_extra("first_token", [ids[0] for ids in completion_ids])
        return [None if ids[0] % 2 else random.random() for ids in completion_ids]

    settings = SETTINGS | {"reward_weights": [1.0, 0.25, 0.5]} | settings
    trainer = getattr(trl, f"{kind}Trainer")(
        model=make_model() if kind == "GRPO" else "saved",
        processing_class=make_tokenizer(),
        reward_funcs=[correct, brief, sometimes],
        train_dataset=make_sums(range(4)).map(lambda _: {"picture": b"\xff\x00", "score": 3}),
        eval_dataset={"held_out": make_sums([4]).select(range(4))},
        args=getattr(trl, f"{kind}Config")(f"work/{name}", **settings),
        **({"rollout_func": rollout_func} if rollout_func else {}),
    )
    if rollout_func:
        add_tool_calls(trainer)
    if out:
        rf.attach(trainer, out=out, behaviors=False)
    trainer.train(resume_from_checkpoint=resume)
    weights = b"".join(p.detach().numpy().tobytes() for p in trainer.model.parameters())
    known = {
        "weights": hashlib.sha256(weights).hexdigest(),
        "next_draws": [random.random(), np.random.random(), torch.rand(1).item()],
        "responses": rewarded,
        "log": trainer.state.log_history,
        "has_polars": "polars" in sys.modules,
    }
    Path(f"{name}-{RANK}.json").write_text(json.dumps(known))


def run_plain():
    # Each rank generates 12 rollouts, so a group of 8 lies on two.
    size = 8 if "RANK" in os.environ else 4
    train("bare", None, num_generations=size, **EVALUATING)
    train("hooked", "hooked", num_generations=size, **EVALUATING)


def run_resumed():
    train("first", "resumed", max_steps=3, save_strategy="steps", save_steps=1)
    train("onward", "resumed", resume="work/first/checkpoint-3")
    train("back", "resumed", resume="work/first/checkpoint-3")
    train("afresh", "resumed", max_steps=3)


def run_others():
    train("reused", "reused", steps_per_generation=2, num_iterations=2)
    train("twice", "twice", max_steps=2, steps_per_generation=1, num_generations=3)
    train("agent", "agent", rollout_func=roll_out, max_steps=2, num_iterations=2)
    make_model().save_pretrained("saved")
    train("rloo", "rloo", "RLOO", beta=0.5, reward_clip_range=(0.0, 1.0))
    Path("blocked").write_text("a file, where a folder is wanted")
    train("blocked", "blocked", **EVALUATING)


def run_example():
    runpy.run_module("trl_hook", run_name="__main__")


for job in sys.argv[1:]:
    globals()[f"run_{job}"]()
