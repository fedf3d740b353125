"""`freetf generate`: its flags, their checks, and the choice of its prompts."""

import argparse
import logging
import re
import sys
from pathlib import Path

from freetf.cli.flags import Parser, positive
from freetf.cli.paths import check_name
from freetf.cli.prompts import PromptRow, is_piped, read_prompts
from freetf.config.schema import MAX_DRAWS
from freetf.console import echo
from freetf.errors import UserError
from freetf.process import heavy_imports

log = logging.getLogger(__name__)

LISTED_BATCH = 32  # samples at once, for the prompts of a file or a pipe
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def run(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    options.chat |= options.system is not None
    if options.chat and not (options.prompt or options.prompts or options.interactive):
        # A chat has no new document to start, so it waits for a prompt.
        options.interactive = bool(sys.stdin and sys.stdin.isatty())
        options.prompts = None if options.interactive else "-"
    _check_mode(options)
    _check_steering(options)
    check_name(options.checkpoint)
    listed = _listed_prompts(options)
    with heavy_imports():
        from freetf.cli.samples import SamplePrinter, load_steered_model

    model, tokenizer, steering = load_steered_model(options)
    answers = model.config.chat_prompts and not (options.raw or options.parse_markers)
    if answers and not (listed or options.prompt or options.interactive):
        raise UserError(
            "this model answers a user's message: give one with --prompt, or talk to it with --chat."
        )
    prompts = listed or [PromptRow.of(text) for text in options.prompt or [""]]
    printer = SamplePrinter(model, tokenizer, options, steering, prompts)
    if options.interactive:
        printer.interactively()
    else:
        size = options.batch_size or (LISTED_BATCH if listed else None)
        printer.in_batches(prompts, size, as_json=options.json or bool(listed))
    return 0


def _listed_prompts(options: argparse.Namespace) -> list[PromptRow]:
    """The prompts of --prompts. With no other source of prompts, all that is piped in, which may be none."""
    if options.prompts:
        if not (listed := read_prompts(options.prompts)):
            where = "standard input" if options.prompts == "-" else options.prompts
            raise UserError(f"there is no prompt in {where}: give one a line, or use --prompt.")
        return listed
    if options.interactive or not is_piped():
        return []
    if not options.prompt:
        echo(
            'Reading prompts from standard input; --prompt "" starts a new document instead.', file=sys.stderr
        )
        return read_prompts("-")
    if sys.stderr.isatty():
        log.warning('standard input is not read beside --prompt; --prompt "$(cat)" would take it.')
    return []


def _parser() -> Parser:
    parser = Parser(
        "generate",
        "Continues prompts, or answers them. A single sample is printed as it is written. "
        "With no prompt, it takes those that are piped in, or else starts a new document.",
    )
    add = parser.add_argument
    add("checkpoint", help="a run folder, a checkpoint, a model folder or a hub name")
    add("--prompt", action="append", metavar="TEXT", help="repeat it for a batch")
    add("--prompts", metavar="FILE", help="one a line, or JSON lines; - is standard input. Prints JSON lines")
    add("--chat", action="store_true", help="answer the prompts, through the model's chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--raw", action="store_true", help="continue the prompts, even if the model answers them by default")
    add("--parse-markers", action="store_true", help="read names such as <|im_start|> in a prompt as markers")
    add("-i", "--interactive", action="store_true", help="answer each line as it is typed")
    add("--num-samples", type=positive, default=1, metavar="N", help="for each prompt")
    add("--max-new-tokens", type=positive, metavar="N", help="100 by default, and 512 in a chat")
    add("--stop", type=_stop, action="append", default=[], metavar="TEXT", help=r"cut here; \n is a line end")
    add("--batch-size", type=positive, metavar="N", help=f"by default all, or {LISTED_BATCH} from a file")
    add("--temperature", type=float, help="0 takes the likeliest token; by default the model's own, or 1")
    add("--top-k", type=int, metavar="K", help="0 keeps every token; by default the model's own")
    add("--top-p", type=float, metavar="P", help="1 keeps every token; by default the model's own")
    add("--seed", type=int, help="without one, every call differs")
    add("--ignore-eos", action="store_true", help="go on past the end-of-text marker")
    add("--json", action="store_true", help="print one JSON object a sample")
    add("--model-class", metavar="MODULE.CLASS", help="if the checkpoint holds a custom class")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: a GPU if there is one")
    add = parser.add_argument_group("choosing a code, for a model with modes").add_argument
    add("--code", type=int, metavar="K", help="the code of all samples; by default each draws one")
    add("--each-code", action="store_true", help="answer once for each code; greedy unless --temperature")
    add("--strength", type=float, metavar="S", help="scales a code's distance from their mean; 1 by default")
    add = parser.add_argument_group("steering the latent, for a model with an encoder").add_argument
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


def _check_steering(options: argparse.Namespace) -> None:
    if options.code is not None and options.each_code:
        raise UserError("--code chooses one code, and --each-code takes them all: give one of them.")
    if options.latents and options.latents_from is not None:
        raise UserError("--latents and --latents-from both set the latents: give one of them.")
    if options.mix is not None and options.toward is None:
        raise UserError("--mix says how far to move toward another text: give that with --toward.")
    for flag in ("--after-prompt", "--keep-bits", "--keep-positions", "--toward"):
        used = getattr(options, flag[2:].replace("-", "_")) not in (None, False)
        if used and not options.latents and options.latents_from is None:
            raise UserError(f"{flag} applies to given latents: add --latents or --latents-from.")


def _check_mode(options: argparse.Namespace) -> None:
    if options.num_samples > MAX_DRAWS:
        raise UserError(f"--num-samples must be at most {MAX_DRAWS:,}, not {options.num_samples:,}.")
    if options.parse_markers and options.chat:
        raise UserError("--parse-markers is for a prompt that has its template already: leave out --chat.")
    if options.raw and options.chat:
        raise UserError("--raw continues a prompt, and --chat or --system answers it: give one of them.")
    if options.prompt and options.prompts:
        raise UserError("--prompt and --prompts both give the prompts: use one of them.")
    if options.interactive and (options.prompts or options.save_latents or options.num_samples > 1):
        raise UserError(
            "an interactive session answers each typed line once: leave out --prompts, --num-samples "
            "and --save-latents, or give --prompt and no --interactive."
        )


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


def _stop(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError(r"must not be empty; a line end is '\n'")
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)
