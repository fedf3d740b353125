"""From texts to batches. `config.DataConfig` says what to read, and `corpus.prepare` does it."""
