"""Importing this package lets transformers' Auto classes open freetf model folders."""

import transformers

from freetf.hf.config import FreetfConfig, FreetfTokenizer
from freetf.hf.model import FreetfForCausalLM

__all__ = ["FreetfConfig", "FreetfForCausalLM", "FreetfTokenizer"]

transformers.AutoConfig.register(FreetfConfig.model_type, FreetfConfig)
transformers.AutoModelForCausalLM.register(FreetfConfig, FreetfForCausalLM)
transformers.AutoTokenizer.register(FreetfConfig, FreetfTokenizer)
