"""The LightningModule, the data module, and what a Trainer takes beside them."""
