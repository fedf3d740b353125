"""Using a trained model: likelihood, generation, and probes of the latent."""
