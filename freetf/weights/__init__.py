"""Models on disk: model folders, checkpoints, and imports from Hugging Face."""
