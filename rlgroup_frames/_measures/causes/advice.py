"""What to do about each cause of a mismatch between sampler and trainer."""

ADVICE = {
    "shift": "Align the two arrays. The logits at position i score the token at i + 1, so look "
    "for a slice, a roll or a padding token that is applied twice, or on one side only.",
    "temperature": "Use one temperature on both sides: divide the trainer's logits by the sampling "
    "temperature, and have the sampler report log-probabilities after temperature (in vLLM, "
    "logprobs_mode=processed_logprobs).",
    "top-p": "Sample with top_p=1 and no top_k or min_p, or cut the same tokens on both sides.",
    "stale-weights": "Check that the sampler gets all the new weights after each update, adapters "
    "included, and that its prefix cache is then cleared.",
    "placeholder": "Take those tokens out of the loss mask if the policy did not sample them, as "
    "with a tool's reply or forced text. Otherwise record their real values.",
    "token": "Look for a logit bias, a penalty, a minimum length or constrained decoding that acts "
    "on those tokens on one side only, or for embeddings that differ for those tokens.",
    "precision": "Nothing needs fixing. Per-token importance weights correct for it.",
    "unknown": "Check that both sides scored the same token ids, after the same prompt, with the "
    "same weights.",
}
NOT_FINITE = "Find the side that gives NaN or an infinity, and keep such tokens out of the loss."
NOT_LOGPROBS = (
    "Log the log-softmax of each sampled token, and check that the loss uses the same values."
)
UNPAIRED = (
    "Give both lists one value for each generated token. Look for an end token, a prompt or a "
    "cut-off that only one side has."
)
WITHOUT_TOKENS = (
    "Log the lists `sampler_logprobs` and `trainer_logprobs` with each rollout, and the audit "
    "will look for the cause."
)
