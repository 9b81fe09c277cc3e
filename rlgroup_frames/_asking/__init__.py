"""Put a question about sampled rollouts to a model, and estimate rates from its answers."""
