"""The check of a GGUF export against freetf: in llama.cpp, or else by reading the files back."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from freetf.errors import UserError
from freetf.export.check import require_close, require_same_ids, streamed_model
from freetf.export.decoder import Decoder
from freetf.export.gguf.commands import code_fields, serve_arguments
from freetf.export.gguf.files import open_file
from freetf.export.gguf.layout import MODEL, Layout, code_file
from freetf.export.gguf.network import restore_tensors
from freetf.export.gguf.server import SERVER, Server, serving
from freetf.export.gguf.vocabulary import Vocabulary
from freetf.weights.tensors import Weights

# For the logits of the likeliest tokens. llama.cpp rounds each layer's input to the weights' type too.
TOLERANCES = {"f32": 0.002, "f16": 0.25, "bf16": 1.0, "q8_0": 2.0}
POSITIONS, TOKENS = 6, 20  # each probe's last positions, and each position's likeliest tokens
_UNDERFLOW = -80  # below this, a float32 probability has lost its digits
_CLEARLY = 1.5  # how many times nearer a rival must be, for rounding not to be the cause


@dataclass
class Result:
    """What the exported files give with one code."""

    code: int | None
    logits: Tensor  # (positions, TOKENS), each position's up to a constant
    tokens: Tensor  # (positions, TOKENS)

    def errors(self, wanted: Tensor) -> Tensor:
        """The differences to logits (positions, vocab), without each position's constant."""
        errors = self.logits - wanted.gather(1, self.tokens)
        errors = torch.where(self.logits < _UNDERFLOW + self.logits[:, :1], errors[:, :1], errors)
        return errors - errors.mean(1, keepdim=True)


def check(decoder: Decoder, layout: Layout, vocabulary: Vocabulary, folder: Path, dtype: str) -> list[str]:
    """Raises a UserError if the export differs from freetf. Returns what was checked, and what was not."""
    prompting = decoder.prompting
    # The server wants room for one more token.
    probes = [ids[: layout.config.max_seq_len - 1] for ids in (prompting.text_ids, prompting.chat_ids)]
    if served := bool(shutil.which(SERVER)):
        engine, results = "llama.cpp", list(_served(decoder, layout, vocabulary, folder, dtype, probes))
    else:
        engine, model = "the files", open_file(folder / MODEL)
        results = [_read_back(layout, model, code, folder, probes) for code in layout.codes]
    error = _compare(decoder, results, probes, engine, TOLERANCES[dtype])
    codes = f" for each of the {len(results)} codes" if len(results) > 1 else ""
    logits = f"logits within {error:.2g} of freetf's{codes} (tolerance {TOLERANCES[dtype]:g})"
    if served:
        what = "a text and a conversation" if vocabulary.chats_alike else "a text"
        return [f"Checked in {SERVER}: the same ids for {what}, and {logits}."]
    return [
        f"Checked by reading the files back: {logits}.",
        f"Not checked, since {SERVER} is not on the PATH: llama.cpp's own ids, chat template and logits.",
    ]


def _compare(
    decoder: Decoder, results: list[Result], probes: list[list[int]], engine: str, tolerance: float
) -> float:
    """The largest error. A weak code can hide in a tolerance, so no other code or block may fit better."""

    def logits(model: Decoder, code: int | None) -> Tensor:
        return torch.cat([model.logits(ids, code)[-POSITIONS:].clone() for ids in probes])

    codes = [None] if decoder.vectors is None else range(len(decoder.vectors))
    wanted = {code: logits(decoder, code) for code in codes}
    rivals = {f"code {code}": values for code, values in wanted.items()}
    if (block := decoder.block) is not None:
        for other in {block - 1, block + 1} & set(range(decoder.config.n_layers)):
            moved = replace(decoder, stored_config=replace(decoder.stored_config, latent_layer=other))
            rivals[f"one before block {other}"] = logits(moved, results[0].code)
    largest = 0.0
    for result in results:
        errors = result.errors(own := wanted[result.code])
        for name, rival in rivals.items():
            if _CLEARLY * result.errors(rival).norm() + TOLERANCES["f32"] < errors.norm():
                raise UserError(f"in {engine}, code {result.code} acts as {name}. Nothing was written.")
        ours = own.gather(1, result.tokens)
        largest = max(largest, require_close(engine, ours + errors, ours, tolerance))
    return largest


def _served(
    decoder: Decoder,
    layout: Layout,
    vocabulary: Vocabulary,
    folder: Path,
    dtype: str,
    probes: list[list[int]],
) -> Iterator[Result]:
    """Each code's result from a server that is started as the user is told to. Checks its ids too."""
    # On the CPU, since a GPU rounds by its own rules, and with no more context than the probes take.
    modest = ["--device", "none", "--threads", str(torch.get_num_threads()), "--no-warmup", "--fit", "off"]
    modest += ["--ctx-size", str(max(map(len, probes)) + 1), "--parallel", "1"]
    # Code 0 comes last, to show that a request that names no code gets nothing of the one before.
    for arguments, codes in groupby(layout.codes[::-1], lambda code: serve_arguments(layout, dtype, code)):
        with serving(folder, [*arguments, *modest]) as server:
            _check_ids(server, decoder, vocabulary)
            for code in codes:
                yield _ask_logits(server, layout, code, probes, vocabulary.end_ids[0])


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
    return Result(code, torch.tensor(logits), torch.tensor([[top["id"] for top in row] for row in rows]))


@torch.no_grad()
def _read_back(
    layout: Layout, model: Weights, code: int | None, folder: Path, probes: list[list[int]]
) -> Result:
    """The result of freetf's own network on the tensors of the `model` file and of the code's."""
    added = open_file(folder / code_file(code)) if code in layout.files else {}
    network = streamed_model(*restore_tensors(layout.config, layout.arch, model, added))
    logits = torch.cat([network(torch.tensor([ids])).logits[0, -POSITIONS:].clone() for ids in probes])
    return Result(code, *logits.topk(TOKENS))
