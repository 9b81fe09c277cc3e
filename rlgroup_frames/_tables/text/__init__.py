"""Plain functions that analyze the policy's text without a model."""
