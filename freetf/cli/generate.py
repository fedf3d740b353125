"""`freetf generate`."""

import argparse
import json
import logging
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path

from freetf.cli.flags import Parser, positive
from freetf.errors import UserError
from freetf.terminal import echo

log = logging.getLogger(__name__)


def _pin(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]+)=([01])", text)):
        raise argparse.ArgumentTypeError(f"must be BIT=0 or BIT=1, not {text!r}")
    return int(match[1]), int(match[2])


def _ranges(text: str) -> list[range]:
    matches = [re.fullmatch(r" *([0-9]+)(?:-([0-9]+))? *", part) for part in text.split(",")]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match]
    if len(ranges) < len(matches) or not all(ranges):
        raise argparse.ArgumentTypeError(f"must be numbers or ranges, such as 0-3,7, not {text!r}")
    return ranges


def _parser() -> Parser:
    parser = Parser("generate", "Continues prompts. A single sample is printed as it is written.")
    add = parser.add_argument
    add("checkpoint", help="a run folder, a checkpoint, a model folder or a hub name")
    add("--prompt", action="append", metavar="TEXT", help="repeat it for a batch; none starts a new document")
    add("--num-samples", type=positive, default=1, metavar="N", help="for each prompt")
    add("--max-new-tokens", type=positive, default=100, metavar="N")
    add("--temperature", type=float, default=1.0, help="0 takes the likeliest token")
    add("--top-k", type=positive, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int, help="without one, every call differs")
    add("--ignore-eos", action="store_true", help="go on past the end-of-text marker")
    add("--json", action="store_true", help="print one JSON object a sample")
    add("--model-class", metavar="MODULE.CLASS", help="if the checkpoint holds a custom class")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add = parser.add_argument_group("steering the latent").add_argument
    add("--latent-seed", type=int, metavar="SEED", help="for the latents alone; by default --seed")
    add("--share-latents", action="store_true", help="one sequence from the prior for all samples")
    add("--prior-prompt", action="store_true", help="draw the prompt's latents from the prior too")
    add("--save-latents", type=Path, metavar="FILE", help="write each sample's latents as JSON")
    add("--latents", type=Path, metavar="FILE", help="replay saved latents")
    add("--latents-from", metavar="TEXT", help="take the latents that the encoder gives this text")
    add("--pin", type=_pin, action="append", default=[], metavar="BIT=VALUE", help="hold a bit at 0 or 1")
    add("--posterior-mode", action="store_true", help="take the encoder's likeliest latents, not a draw")
    add("--after-prompt", action="store_true", help="start the given latents at the first new token")
    add("--keep-bits", type=_ranges, metavar="0-3,7", help="use only these bits of the given latents")
    add("--keep-positions", type=_ranges, metavar="0-3,7", help="use only these of the given latents")
    add("--toward", metavar="TEXT", help="move the given latents toward this text's")
    add("--mix", type=float, metavar="SHARE", help="the share of bits to take from --toward; 0.5 by default")
    return parser


def _check(options: argparse.Namespace) -> None:
    if options.latents and options.latents_from is not None:
        raise UserError("--latents and --latents-from both set the latents: give one of them.")
    if options.mix is not None and options.toward is None:
        raise UserError("--mix says how far to move toward another text: give that with --toward.")
    for flag in ("--after-prompt", "--keep-bits", "--keep-positions", "--toward"):
        used = getattr(options, flag[2:].replace("-", "_")) not in (None, False)
        if used and not options.latents and options.latents_from is None:
            raise UserError(f"{flag} applies to given latents: add --latents or --latents-from.")


def run(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    _check(options)
    import torch

    from freetf.inference.generation import generate
    from freetf.inference.steering import (
        Steering,
        encode_latents,
        interpolate_latents,
        load_latents,
        save_latents,
    )
    from freetf.storage import check_output
    from freetf.weights.loading import load_for_sampling

    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("there is no GPU here: leave out --device.")
    if options.save_latents:
        check_output(options.save_latents, "codes")
    steering = Steering(
        seed=options.latent_seed,
        shared=options.share_latents,
        prior_prompt=options.prior_prompt,
        codes=options.latents and load_latents(options.latents),
        pins=dict(options.pin),
        after_prompt=options.after_prompt,
        mode=options.posterior_mode,
    )
    model_class = None
    if options.model_class:
        from freetf.model.transformer import FreeTransformer
        from freetf.runs.overrides import find_class

        model_class = find_class(options.model_class, FreeTransformer)
    model, tokenizer = load_for_sampling(options.checkpoint, options.device != "cpu", model_class)
    if not model.config.latent_bits and (steering != Steering() or options.save_latents):
        raise UserError("this model has no latent (latent_bits=0): leave out the flags that steer it.")
    seed = options.latent_seed or 0
    encode = partial(encode_latents, model, tokenizer, seed=seed, mode=options.posterior_mode)
    if options.latents_from is not None:
        steering.codes = [encode(options.latents_from)]
    if options.toward is not None:
        target, mix = encode(options.toward), 0.5 if options.mix is None else options.mix
        steering.codes = [interpolate_latents(row, target, mix, seed) for row in steering.codes or ()]
    if spans := options.keep_positions:
        steering.codes = [
            [code if any(place in span for span in spans) else None for place, code in enumerate(row)]
            for row in steering.codes or ()
        ]
    if spans := options.keep_bits:  # cut short, so that a vast range gets its error at once
        steering.keep_bits = [bit for span in spans for bit in span[: model.config.latent_bits + 1]]

    prompts = [prompt for prompt in options.prompt or [""] for _ in range(options.num_samples)]
    streaming = len(prompts) == 1 and not options.json
    unprinted = list(prompts)  # the prompt waits for the first piece, so that an error prints alone

    def stream(row: int, piece: str) -> None:
        echo(unprinted.pop() if unprinted else "", piece, sep="", end="")

    completions = generate(
        model,
        tokenizer,
        prompts,
        max_new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        seed=options.seed,
        stop_at_eos=not options.ignore_eos,
        steering=steering,
        on_text=stream if streaming else None,
    )
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True), 1):
        if options.json:
            echo(json.dumps({"prompt": prompt} | asdict(completion)))
        elif streaming:
            stream(0, "\n")
        else:
            echo(f"--- {number} ---\n{prompt}{completion.text}")
    if any(completion.finish == "context" for completion in completions):
        log.warning(f"stopped early: the model's context of {model.config.max_seq_len} tokens is full.")
    if options.save_latents:
        save_latents(options.save_latents, [completion.codes for completion in completions])
    return 0
