"""All randomness, as sources: their laws, their samplers and their sums over lags."""
