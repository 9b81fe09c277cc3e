"""Why sampler and trainer disagree. Each cause is tested by trying its cure on the tokens."""
