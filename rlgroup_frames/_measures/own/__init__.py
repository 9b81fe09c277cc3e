"""The user's own behaviors: their values in every rollout, and the measures made of them."""
