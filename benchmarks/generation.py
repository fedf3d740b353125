"""`python -m benchmarks.generation [MODEL]`: `freetf generate` on a CPU, beside transformers in each type.

All take turns at greedy tokens after the same prompts. A speed includes the prompt, and leaves out loading.
"""

import statistics
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import freetf
from benchmarks.measure import seconds
from freetf.cli.output import print_table
from freetf.model.ops import prepare_for_decoding
from freetf.weights.loading import load_for_sampling

PROMPT, NEW_TOKENS, TURNS = 8, 64, 5


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
    torch.manual_seed(0)
    model, tokenizer = load_for_sampling(name, gpu=False)
    model.config = replace(model.config, eos_id=None, stop_ids=None)  # so that no row ends early
    packing = seconds(partial(prepare_for_decoding, model))
    peers: dict[Any, Any] = {
        dtype: AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    }
    ours = partial(freetf.generate, model, tokenizer, temperature=0, max_new_tokens=NEW_TOKENS)
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    table = []
    for rows in (1, 16):
        prompts = torch.randint(100, 1000, (rows, PROMPT))
        calls = {"freetf": partial(ours, prompts.tolist())}
        for dtype, peer in peers.items():
            calls[f"transformers, {dtype}"] = partial(peer.generate, prompts, **greedy)
        turns = [{case: seconds(call) for case, call in calls.items()} for _ in range(TURNS + 1)][1:]
        for case in calls:
            speed = rows * NEW_TOKENS / statistics.median(turn[case] for turn in turns)
            lead = statistics.median(turn[case] / turn["freetf"] for turn in turns)
            table.append([str(rows), case, f"{speed:.1f}", f"{lead:.2f}x"])
    title = f"{name}, {torch.get_num_threads()} threads; preparing took {packing:.1f} s"
    print_table(title, ["batch", "library", "tokens/s", "freetf's lead"], table)


if __name__ == "__main__":
    main()
