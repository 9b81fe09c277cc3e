"""Write small runs with real log-probabilities and one planted fault each, and score the audit.

    python benchmarks/mismatch_runs.py write FOLDER    # needs torch and transformers
    python benchmarks/mismatch_runs.py score FOLDER

A model samples 48 responses of 32 tokens for each fault. Nothing is trained, and the rewards are
random. The sampler's layers round their weights and outputs to bfloat16. Each run's folder is named
`CAUSE.DETAIL`, after the cause that the audit should give.
"""

import argparse
import copy
import json
import random
from pathlib import Path

PROMPTS = [
    "The city council voted on Tuesday to",
    "To make a simple loaf of bread, you",
    "In the second half of the match, the",
    "Scientists at the University of California have found",
    "She opened the door and saw that",
    "The President of the United States said",
]
STEPS, SIBLINGS, LENGTH = 12, 4, 32


def write_runs(folder, name, seed):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    trainer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    sampler = round_to_bfloat16(copy.deepcopy(trainer))
    starts = [ids[:6] for ids in tokenizer(PROMPTS)["input_ids"]]
    prompts = torch.tensor(starts * (STEPS // len(starts))).repeat_interleave(SIBLINGS, 0)
    steps = torch.arange(len(prompts)) // SIBLINGS + 1
    comma = tokenizer(",")["input_ids"][-1]

    def save(run, ids, sampled, trained):
        rng = random.Random(seed)
        (folder / run).mkdir(parents=True, exist_ok=True)
        with (folder / run / "rollouts.jsonl").open("w") as file:
            for n, own in enumerate(ids.tolist()):
                row = {
                    "step": int(steps[n]),
                    "group_id": "g",
                    "prompt": tokenizer.decode(prompts[n]),
                    "response": tokenizer.decode(own),
                    "reward": float(rng.random() < 0.5),
                    "token_ids": own,
                    "tokens": [tokenizer.decode([token]) for token in own],
                    "sampler_logprobs": [round(x, 5) for x in sampled[n].tolist()],
                    "trainer_logprobs": [round(x, 5) for x in trained[n].tolist()],
                }
                file.write(json.dumps(row) + "\n")

    def favour_comma(logits):
        logits[:, comma] += 1.5
        return logits

    def blur(logits):
        return logits + 0.7 * torch.randn_like(logits)

    changes = {
        "temperature.0.85": lambda logits: logits / 0.85,
        "temperature.1.3": lambda logits: logits / 1.3,
        "top-p.0.95": lambda logits: keep_top_p(logits, 0.95),
        "token.comma": favour_comma,
        "unknown.noisy-logits": blur,
    }
    for run, change in changes.items():
        ids, sampled = sample(sampler, prompts, change)
        save(run, ids, sampled, score(trainer, prompts, ids))

    # The other faults need no new samples.
    ids, sampled = sample(sampler, prompts, lambda logits: logits)
    trained = score(trainer, prompts, ids)
    save("precision.bfloat16", ids, sampled, trained)
    early = torch.nn.functional.pad(trained[:, 1:], (0, 1))
    save("shift.left", ids, sampled, early)
    save("shift.from-step-9", ids, sampled, torch.where(steps[:, None] >= 9, early, trained))
    filled = sampled.clone()
    filled[::12, 10:14] = 0
    save("placeholder.rare", ids, filled, trained)
    save("unknown.other-prompt", ids, sampled, score(trainer, prompts.roll(SIBLINGS, 0), ids))
    for step in range(2, STEPS + 1):
        for weights in trainer.parameters():
            if weights.dim() == 2 and len(weights) < len(tokenizer):
                weights += 0.015 * weights.std() * torch.randn_like(weights)
        trained[steps == step] = score(trainer, prompts[steps == step], ids[steps == step])
    save("stale-weights.random-walk", ids, sampled, trained)


def round_to_bfloat16(model):
    for weights in model.parameters():
        weights.copy_(weights.bfloat16())
    for layer in model.base_model.modules():
        if hasattr(layer, "weight"):
            layer.register_forward_hook(lambda _, __, output: output.bfloat16().float())
    return model


def keep_top_p(logits, share):
    ordered, order = logits.sort(descending=True)
    probabilities = ordered.softmax(-1)
    is_cut = probabilities.cumsum(-1) - probabilities >= share
    return logits.masked_fill(is_cut.scatter(1, order, is_cut), -float("inf"))


def sample(model, prompts, change):
    """Token ids, and their log-probabilities after `change` has had the logits."""
    import torch

    ids, values, cache, latest = [], [], None, prompts
    for _ in range(LENGTH):
        output = model(latest, past_key_values=cache, use_cache=True, logits_to_keep=1)
        logprobs = change(output.logits[:, -1]).log_softmax(-1)
        totals = logprobs.exp().cumsum(-1)
        latest = torch.searchsorted(totals, torch.rand(len(totals), 1) * totals[:, -1:])
        cache = output.past_key_values
        ids.append(latest)
        values.append(logprobs.gather(1, latest))
    return torch.cat(ids, 1), torch.cat(values, 1)


def score(model, prompts, ids):
    import torch

    logits = model(torch.cat([prompts, ids[:, :-1]], 1), logits_to_keep=LENGTH).logits
    return logits.gather(2, ids[..., None])[..., 0] - logits.logsumexp(-1)


def score_audit(folder):
    import rlgroup_frames as rf

    runs = sorted(path for path in folder.iterdir() if path.is_dir())
    n_right = 0
    for run in runs:
        found = rf.inspect_tokens(run)
        n_right += found.cause == run.name.partition(".")[0]
        print(f"{run.name:28}{found.cause:15}{found.finding}")
    print(f"{n_right} of {len(runs)} causes are right.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["write", "score"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.action == "write":
        write_runs(given.folder, given.model, given.seed)
    else:
        score_audit(given.folder)
