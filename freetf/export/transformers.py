"""The transformers format: a folder that opens as a stock model of its family."""

import io
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from freetf.errors import UserError
from freetf.export.check import require_close, require_same_ids
from freetf.export.decoder import EMBEDDING, HEAD, Decoder, Report, with_biases
from freetf.io import write_json, write_text
from freetf.weights import llama, tensors
from freetf.weights.description import (
    GENERATION_CONFIG,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    write_sampling,
)
from freetf.weights.locating import CONFIG, WEIGHTS
from freetf.weights.tensors import LazyTensor, Weights

_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# By how much a logit may differ from freetf's, as a share of the largest one.
_TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}
_NEGLIGIBLE = 1e-3  # a token's chance to be one of the embedding's spare rows
_ROWS = 1024

_USAGE = """\
```python
from transformers import pipeline

generate = pipeline("text-generation", "FOLDER_OR_HUB_NAME")
print(generate({prompt}, max_new_tokens=64)[0]["generated_text"]{reply})
```"""
_SGLANG = (
    "Do not serve this model with SGLang. By its source, it skips a Llama's feed-forward biases without a "
    "word, and a code with them. vLLM's source reads them."
)


def write(decoder: Decoder, folder: Path, target: Path, code: int | None, dtype: str) -> Report:
    """Writes the model to `folder`, and checks what transformers makes of it."""
    if code is not None:
        decoder = decoder.with_code(code)
    if decoder.family == "qwen2" and not _has_qwen2_tokenizer(decoder):
        decoder = replace(decoder, family="llama")
    config, prompting = decoder.config, decoder.prompting
    if decoder.family != "qwen2" and (config.qkv_bias or config.out_bias):  # one switch gives all four a bias
        decoder = replace(decoder, tensors=with_biases(decoder.tensors, ".self_attn."))
    probes = [ids[: config.max_seq_len] for ids in (prompting.text_ids, prompting.chat_ids) if ids]
    wanted = torch.cat([decoder.logits(ids) for ids in probes])

    write_json(folder / CONFIG, _model_config(decoder, _TYPES[dtype]))
    _write_tokenizer(folder, decoder)
    _write_generation_config(folder, decoder, wanted)
    rounded = {name: _as_type(weight, _TYPES[dtype]) for name, weight in decoder.tensors.items()}
    tensors.write(folder / WEIGHTS, rounded, checksum=False)
    checked = _check(folder, decoder, dtype, probes, wanted)

    chat = config.chat_template is not None
    usage = _USAGE.format(
        prompt='[{"role": "user", "content": "Hello!"}]' if chat else '"Once"',
        reply='[-1]["content"]' if chat else "",
    )
    name, traps = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[decoder.family], [_SGLANG] if config.mlp_bias else []
    opens = f"It opens in transformers as a {name}, and its README.md shows how."
    return Report("\n\n".join([usage, *traps]), [checked, opens, *traps])


def _as_type(weight: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    return LazyTensor(weight.shape, lambda: weight.read().to(dtype))


def _has_qwen2_tokenizer(decoder: Decoder) -> bool:
    """Whether the tokenizer cuts a text as Qwen2's does. transformers imposes that on any Qwen2 model."""

    def pieces(tokenizer: Tokenizer) -> object:
        text = decoder.prompting.text + "e\u0301"  # which NFC composes
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        return tokenizer.pre_tokenizer and tokenizer.pre_tokenizer.pre_tokenize_str(text)

    return pieces(decoder.prompting.tokenizer) == pieces(transformers.Qwen2Tokenizer().backend_tokenizer)


def _markers(decoder: Decoder) -> dict[str, Any]:
    prompting = decoder.prompting
    ends = [i for i in dict.fromkeys([prompting.eos_id, *prompting.end_ids]) if i is not None]
    return {"bos_token_id": prompting.bos_id, "eos_token_id": ends if len(ends) > 1 else prompting.eos_id}


def _model_config(decoder: Decoder, dtype: torch.dtype) -> dict[str, Any]:
    """The contents of config.json. RoPE has the older keys, which transformers 4 and 5 both read."""
    config, family = decoder.config, decoder.family
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]
    stored: dict[str, Any] = {"architectures": [architecture], "model_type": family}
    stored |= {theirs: getattr(config, ours) for ours, theirs in llama.SIZES.items()}
    stored |= _markers(decoder) | {
        "pad_token_id": None,  # or that row of the embedding would not train
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "max_position_embeddings": config.max_seq_len,
        "rms_norm_eps": float(config.norm_eps),
        "rope_theta": float(config.rope_theta),
        "rope_scaling": config.rope_scaling,
        "tie_word_embeddings": config.tie_embeddings,
        "transformers_version": transformers.__version__,  # or it warns of a Mistral's tokenizer
        **dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch.")),
    }
    if family not in ("mistral", "qwen2"):
        stored["attention_bias"] = config.qkv_bias or config.out_bias
    if family in ("llama", "smollm3"):
        stored["mlp_bias"] = config.mlp_bias
    if family != "llama":
        stored["sliding_window"] = None
    if family == "smollm3":
        stored["no_rope_layers"] = [int(i not in (config.nope_layers or ())) for i in range(config.n_layers)]
    return stored


def _write_tokenizer(folder: Path, decoder: Decoder) -> None:
    prompting, padding = decoder.prompting, (decoder.config.chat_variables or {}).get("pad_token")
    tokenizer = prompting.tokenizer
    bos, eos = (None if i is None else tokenizer.id_to_token(i) for i in (prompting.bos_id, prompting.eos_id))
    settings = {
        # A family's own class would build the tokenizer anew, by its own rules.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": eos,
        "pad_token": padding if padding and tokenizer.token_to_id(padding) is not None else eos,
        "unk_token": None,
        "padding_side": "left",
        "model_max_length": decoder.config.max_seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_text(folder / TOKENIZER, tokenizer.to_str())
    write_json(folder / TOKENIZER_CONFIG, settings)
    if prompting.messages:
        write_text(folder / TEMPLATE, prompting.template)


def _write_generation_config(folder: Path, decoder: Decoder, logits: Tensor) -> None:
    """Writes the end ids and the sampling settings. `logits` (T, vocab) are freetf's on some text."""
    config, known = decoder.config, decoder.prompting.tokenizer.get_vocab_size()
    settings = _markers(decoder) | {"pad_token_id": decoder.prompting.eos_id}
    # freetf never draws the rows past the tokenizer's last id. A trained model does not either, and there a
    # ban would only silence the tokens that a user adds later.
    if (logits[:, known:].logsumexp(1) - logits.logsumexp(1)).exp().mean() > _NEGLIGIBLE:
        settings["suppress_tokens"] = list(range(known, config.vocab_size))
    write_json(folder / GENERATION_CONFIG, settings)
    if config.sampling:
        write_sampling(folder, config.sampling)


def _check(folder: Path, decoder: Decoder, dtype: str, probes: list[list[int]], wanted: Tensor) -> str:
    """Compares the folder's ids in transformers, and its logits on the `probes`, with freetf's."""
    engine, prompting = f"transformers {transformers.__version__}", decoder.prompting
    try:
        with redirect_stderr(io.StringIO()):  # its progress bar
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        model, faults = loaded
        if any(faults.values()):
            raise ValueError(faults)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        ids = {"a text": (tokenizer(prompting.text, verbose=False).input_ids, prompting.text_ids)}
        if prompting.messages:
            chat = tokenizer.apply_chat_template(
                prompting.messages, add_generation_prompt=True, tokenizer_kwargs={"verbose": False}
            )
            ids["a conversation"] = (chat.input_ids, prompting.chat_ids)
    except Exception as error:  # transformers raises many kinds
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"{engine} cannot open this model as a {decoder.family}: {reason}") from error
    for what, (theirs, ours) in ids.items():
        require_same_ids(engine, what, theirs, ours)

    scale = max(1.0, float(wanted.abs().max()))
    if dtype != "f32":  # the room for rounding would also hide a weak code, or RoPE that is misread
        require_close(engine, _logits(model, decoder.tensors, probes), wanted, _TOLERANCES["f32"] * scale)
    tolerance = _TOLERANCES[dtype] * scale
    found = _logits(model, tensors.in_file(folder / WEIGHTS), probes)
    return (
        f"Checked in {engine} on {' and '.join(ids)}: the same ids, and logits within "
        f"{require_close(engine, found, wanted, tolerance):.2g} of freetf's (tolerance {tolerance:.2g})."
    )


@torch.no_grad()
def _logits(model: Any, weights: Weights, probes: list[list[int]]) -> Tensor:
    """The model's float32 logits (all positions, vocab) with these weights, one matrix in memory at a time.

    transformers maps the file, and the pages that it touched would stay. Nor do all CPUs suit 16 bits.
    """
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        weights = weights | {HEAD: weights[EMBEDDING]}
    vectors = {name: weight.read().float() for name, weight in weights.items() if len(weight.shape) == 1}
    model.load_state_dict(vectors, strict=False, assign=True)
    for name, part in model.named_modules():
        if isinstance(part, nn.Linear):
            part.forward = partial(_linear, weights[f"{name}.weight"], part.bias)  # type: ignore[method-assign]
        elif isinstance(part, nn.Embedding):
            part.forward = lambda input: weights[EMBEDDING].read()[input].float()  # type: ignore[method-assign]
    return torch.cat([model(torch.tensor([ids]), use_cache=False).logits[0] for ids in probes])


def _linear(weight: LazyTensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """A linear layer in float32, which widens a few rows of its matrix at a time."""
    y = x.new_empty(*x.shape[:-1], weight.shape[0])
    for rows, outputs in zip(weight.read().split(_ROWS), y.split(_ROWS, -1), strict=True):
        outputs.copy_(F.linear(x, rows.float()))
    return y if bias is None else y.add_(bias)
