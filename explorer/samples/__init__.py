"""Small models for the demo and the notebooks. Each function returns `(model, args)`."""

from explorer.samples.models import cnn, slow_vocoder, transformer_block

__all__ = ["cnn", "slow_vocoder", "transformer_block"]
