"""Train, evaluate and sample Free Transformers (arXiv:2510.17558)."""

from importlib import import_module
from typing import Any

# Lazy, so that `freetf --help` does not wait for torch.
_EXPORTS = {
    "BinaryMapper": "freetf.model.latent",
    "Block": "freetf.model.layers",
    "CorpusDataModule": "freetf.lightning.datamodule",
    "DataConfig": "freetf.data.config",
    "FEDEmbedding": "freetf.model.layers",
    "FreeTransformer": "freetf.model.transformer",
    "FreeTransformerConfig": "freetf.model.config",
    "FreeTransformerModule": "freetf.lightning.module",
    "OptimizerConfig": "freetf.config.schema",
    "describe_codes": "freetf.inference.codes",
    "encode_rows": "freetf.inference.rows",
    "export_model": "freetf.export",
    "from_pretrained": "freetf.weights.pretrained",
    "generate": "freetf.inference.generation",
    "label_rows": "freetf.inference.codes",
    "load": "freetf.weights.loading",
    "log_likelihood": "freetf.inference.rows",
    "save": "freetf.weights.folder",
    "train": "freetf.runs.train",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'freetf' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
