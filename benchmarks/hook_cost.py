"""Print the TRL hook's share of a training step's CPU time, for small random models.

Run it in an environment that has TRL, with `examples/` on PYTHONPATH. The child processes are
left out: the trainer never waits for them.
"""

import tempfile
import time

import torch
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl_hook import SETTINGS, brief, correct, make_model, make_sums, make_tokenizer

import rlgroup_frames as rf


def measure_share(width, layers):
    spent = []

    def time_calls(name):
        method = getattr(trainer, name)

        def timed(inputs):
            start = time.process_time()
            output = method(inputs)
            spent.append(time.process_time() - start)
            return output

        setattr(trainer, name, timed)

    with tempfile.TemporaryDirectory() as folder:
        # Each batch is used twice, so that it has log-probabilities to write.
        settings = SETTINGS | {"max_steps": 8, "num_iterations": 2, "max_completion_length": 32}
        trainer = GRPOTrainer(
            model=make_model(width, layers),
            processing_class=make_tokenizer(),
            reward_funcs=[correct, brief],
            train_dataset=make_sums(range(5)),
            args=GRPOConfig(folder, **settings),
        )
        trainer.remove_callback(PrinterCallback)
        # One clock lies inside the hook, and one around it.
        time_calls("_generate_and_score_completions")
        rf.attach(trainer, out=f"{folder}/rollouts", behaviors=False)
        time_calls("_generate_and_score_completions")
        start = time.process_time()
        trainer.train()
        whole = time.process_time() - start
    return trainer.model.num_parameters(), (sum(spent[1::2]) - sum(spent[::2])) / whole


if __name__ == "__main__":
    torch.set_num_threads(1)
    for size in ((32, 1), (256, 2)):
        print("{:>9,} parameters: the hook takes {:.2%} of a step".format(*measure_share(*size)))
