"""Train a tiny random model with TRL on the CPU, and capture every rollout. Nothing is downloaded.

pip install trl rlgroup-frames
python examples/trl_hook.py
rlgroup audit trl-demo/rollouts
"""

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import rlgroup_frames as rf

WORDS = ["<pad>", "<end>", "<unknown>", "add", "and", "is", *"0123456789"]
SETTINGS = {
    "max_steps": 4,
    "per_device_train_batch_size": 6,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "max_completion_length": 8,
    "reward_weights": [1.0, 0.25],
    "learning_rate": 1e-3,
    "logging_steps": 2,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}is",
    )


def make_model(width=32, layers=1):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    return LlamaForCausalLM(config)


def make_sums(firsts):
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": f"add {a} and {b}"}], "solution": str(a + b)}
            for a in firsts
            for b in range(5)
        ]
    )


def correct(completions, solution, **_):
    texts = [messages[-1]["content"] for messages in completions]
    return [float(answer in text.split()) for text, answer in zip(texts, solution, strict=True)]


def brief(completion_ids, **_):
    return [1 / len(ids) for ids in completion_ids]


if __name__ == "__main__":
    trainer = GRPOTrainer(
        model=make_model(),
        processing_class=make_tokenizer(),
        reward_funcs=[correct, brief],
        train_dataset=make_sums(range(5)),
        args=GRPOConfig("trl-demo", **SETTINGS),
    )
    rf.attach(trainer, out="trl-demo/rollouts")
    trainer.train()
