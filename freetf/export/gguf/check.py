"""The check of a GGUF export against freetf: in llama.cpp, or else by reading the files back."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from freetf.errors import UserError
from freetf.export.check import require_close, require_same_ids, streamed_model
from freetf.export.decoder import Decoder
from freetf.export.gguf.commands import code_fields, serve_arguments
from freetf.export.gguf.layout import Layout
from freetf.export.gguf.network import restore_tensors
from freetf.export.gguf.server import SERVER, Server, serving
from freetf.export.gguf.vocabulary import Vocabulary
from freetf.weights.tensors import in_memory

# For the logits of the likeliest tokens. llama.cpp rounds each layer's input to the weights' type too.
TOLERANCES = {"f32": 0.002, "f16": 0.25, "bf16": 1.0, "q8_0": 2.0}
POSITIONS, TOKENS = 6, 20  # each probe's last positions, and each position's likeliest tokens
_UNDERFLOW = -80  # below this, a float32 probability has lost its digits
_TABLES = {"embedding.weight", "embedding.A.weight", "head.weight"}  # with a row for each token

# A code, and its likeliest tokens' logits (positions, TOKENS), each position's up to a constant, and ids.
Result = tuple[int | None, Tensor, Tensor]


@dataclass
class Written:
    """An export in its folder, and the decoder that it must equal."""

    decoder: Decoder
    layout: Layout  # with the tensors as the files hold them
    vocabulary: Vocabulary
    folder: Path
    dtype: str


def check(written: Written) -> list[str]:
    """Raises a UserError if the export differs from freetf. Returns what was checked, and what was not."""
    served, tolerance = shutil.which(SERVER), TOLERANCES[written.dtype]
    error = require_close("llama.cpp" if served else "the files", *_both_logits(written), tolerance)
    codes = f" for each of the {n} codes" if (n := len(written.layout.codes)) > 1 else ""
    logits = f"logits within {error:.2g} of freetf's{codes} (tolerance {tolerance:g})"
    if served:
        what = "a text and a conversation" if written.vocabulary.chats_alike else "a text"
        return [f"Checked in {SERVER}: the same ids for {what}, and {logits}."]
    return [
        f"Checked by reading the tensors back: {logits}.",
        f"Not checked, since {SERVER} is not on the PATH: llama.cpp's ids, chat template, RoPE and logits.",
    ]


def check_miniature(written: Written) -> None:
    """Raises a UserError if the float32 export of a model's miniature differs from freetf."""
    if not torch.allclose(*_both_logits(written), rtol=0, atol=TOLERANCES["f32"]):
        raise UserError(
            "a miniature with this model's settings gets other logits from GGUF than in freetf, even in "
            "float32. Nothing was written. Update llama.cpp, or use --format transformers."
        )


def _both_logits(written: Written) -> tuple[Tensor, Tensor]:
    """The export's logits (codes, positions, TOKENS), without each position's constant, and freetf's."""
    prompting, limit = written.decoder.prompting, written.decoder.config.max_seq_len
    probes = [ids[: limit - 1] for ids in (prompting.text_ids, prompting.chat_ids)]  # room for an answer
    results = _served(written, probes) if shutil.which(SERVER) else _read_back(written, probes)
    codes, logits, ids = zip(*results, strict=True)
    found, tokens = torch.stack(logits), torch.stack(ids)

    used = torch.cat([tokens.flatten(), *map(torch.tensor, probes)]).unique()
    decoder, renumbered = _with_tokens(written.decoder, used), partial(torch.searchsorted, used)
    probes = [renumbered(torch.tensor(probe)).tolist() for probe in probes]
    ours = [torch.cat([decoder.logits(probe, code)[-POSITIONS:] for probe in probes]) for code in codes]
    wanted = torch.stack(ours).gather(2, renumbered(tokens))

    errors = found - wanted
    errors = torch.where(found < _UNDERFLOW + found[..., :1], errors[..., :1], errors)
    return wanted + errors - errors.mean(2, keepdim=True), wanted


def _with_tokens(decoder: Decoder, used: Tensor) -> Decoder:
    """The decoder with only the `used` tokens, numbered from 0. All of them can outweigh the export."""
    stored, parts = decoder.stored, used.chunk(16)  # each read keeps only its own pages of a mapped file
    tables = {name: torch.cat([stored[name].read()[p] for p in parts]) for name in _TABLES & stored.keys()}
    config = replace(decoder.stored_config, vocab_size=len(used), bos_id=None, eos_id=None, stop_ids=None)
    return replace(decoder, stored_config=config, stored=stored | in_memory(tables))


def _served(written: Written, probes: list[list[int]]) -> Iterator[Result]:
    """Each code's result from a server that is started as the user is told to. Checks its ids too."""
    layout, dtype = written.layout, written.dtype
    # On the CPU, since a GPU rounds by its own rules, and with no more context than the probes take.
    modest = ["--device", "none", "--threads", str(torch.get_num_threads()), "--no-warmup", "--fit", "off"]
    modest += ["--ctx-size", str(max(map(len, probes)) + 1), "--parallel", "1"]
    # Code 0 comes last, to show that a request that names no code gets nothing of the one before.
    for arguments, codes in groupby(layout.codes[::-1], lambda code: serve_arguments(layout, dtype, code)):
        with serving(written.folder, [*arguments, *modest]) as server:
            _check_ids(server, written.decoder, written.vocabulary)
            for code in codes:
                yield _ask_logits(server, layout, code, probes, written.vocabulary.end_ids[0])


def _check_ids(server: Server, decoder: Decoder, vocabulary: Vocabulary) -> None:
    def ids(text: str) -> list[int]:
        return server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]

    prompting = decoder.prompting
    require_same_ids("llama.cpp", "a text", ids(vocabulary.text_start + prompting.text), prompting.text_ids)
    rendered = server.ask("/apply-template", {"messages": prompting.messages})["prompt"]
    if vocabulary.chats_alike:
        require_same_ids("llama.cpp", "a conversation", ids(rendered), prompting.chat_ids)


def _ask_logits(
    server: Server, layout: Layout, code: int | None, probes: list[list[int]], end_id: int
) -> Result:
    # The server reports nothing for a token that is half a character, so it is made to pick a marker.
    request = {"n_predict": 1, "n_probs": TOKENS, "logit_bias": [[end_id, 1e6]]} | code_fields(layout, code)
    rows = []
    for ids in probes:
        for step, end in enumerate(range(1, len(ids) + 1)[-POSITIONS:]):
            going_on = {"cache_prompt": True} if step else {}
            answer = server.ask("/completion", request | going_on | {"prompt": ids[:end]})
            rows.append(answer["completion_probabilities"][0]["top_logprobs"])
    # A number that is not finite arrives as null.
    logits = [[torch.nan if top["logprob"] is None else top["logprob"] for top in row] for row in rows]
    return code, torch.tensor(logits), torch.tensor([[top["id"] for top in row] for row in rows])


@torch.no_grad()
def _read_back(written: Written, probes: list[list[int]]) -> Iterator[Result]:
    """Each code's result from freetf's own network, on the tensors of model.gguf and of the code's file."""
    layout = written.layout
    for code in layout.codes:
        added = {} if code is None else layout.files.get(code, {})
        network = streamed_model(*restore_tensors(layout.config, layout.arch, layout.tensors, added))
        logits = torch.cat([network(torch.tensor([ids]), last=POSITIONS).logits[0] for ids in probes])
        del network  # before the next one reads its embedding
        yield code, *logits.topk(TOKENS)
