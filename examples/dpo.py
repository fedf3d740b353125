"""Direct preference optimization (Rafailov et al. 2023, arXiv:2305.18290) of all of a model's weights.

python examples/dpo.py runs/a preferences.jsonl tuned-model

Each row of the file has a `prompt`, a `chosen` reply and a `rejected` one, as texts or as lists of turns.
"""

import argparse
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import freetf
from freetf.errors import UserError


def tune(args):
    if args.out.exists():
        raise UserError(f"{args.out} exists: name a new folder.")
    model, tokenizer = freetf.load(args.model, args.device)
    model.float()  # small updates would vanish in bf16
    sides = [
        freetf.encode_rows(model, tokenizer, args.preferences, prompt_field="prompt", completion_field=name)
        for name in ("chosen", "rejected")
    ]
    if len(sides[0]) != len(sides[1]):
        raise UserError(
            f"{args.preferences} has rows with several replies: give one chosen and one rejected."
        )
    pairs, rng = list(zip(*sides, strict=True)), random.Random(0)
    rng.shuffle(pairs)
    batches = [pairs[start : start + args.batch_size] for start in range(0, len(pairs), args.batch_size)]

    def log_odds(index):
        """log p(chosen) - log p(rejected), for each preference of a batch."""
        rows = [row for pair in batches[index] for row in pair]
        batch = {name: pad_sequence([row[name] for row in rows], True).to(args.device) for name in rows[0]}
        torch.manual_seed(index)  # an encoder draws its latents with the same noise every time
        chosen, rejected = freetf.log_likelihood(model, **batch).view(-1, 2).unbind(1)
        return chosen - rejected

    # The reference is the model before tuning. Its scores never change, so no copy of it is kept.
    with torch.no_grad():
        reference = [log_odds(index) for index in range(len(batches))]

    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0)
    for epoch in range(1, args.epochs + 1):
        margins = []
        for index in rng.sample(range(len(batches)), len(batches)):
            margin = args.beta * (log_odds(index) - reference[index])
            optimizer.zero_grad()
            (-F.logsigmoid(margin).mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
            margins.append(margin.detach())
        seen = torch.cat(margins)
        print(f"epoch {epoch}: margin {seen.mean():.3f}, positive in {(seen > 0).float().mean():.0%} of rows")
    freetf.save(model, tokenizer, args.out)
    print(f"Wrote {args.out}")


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a run or a model folder")
    parser.add_argument("preferences", type=Path, help="a file in any format that training reads")
    parser.add_argument("out", type=Path, help="a new folder for the tuned model")
    parser.add_argument("--beta", type=float, default=0.1, help="a higher one stays closer to the reference")
    parser.add_argument("--lr", type=float, default=5e-6)
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--batch-size", type=positive, default=4, help="preferences in a step")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    try:
        tune(parser.parse_args())
    except (UserError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
