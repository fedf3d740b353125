"""From texts to batches. `config.DataConfig` says what to read, and corpus.py tells the stages in order."""
