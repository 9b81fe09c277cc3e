"""Find why the sampler's and the trainer's log-probabilities disagree.

Each possible cause is tested by applying its correction to the tokens.
"""
