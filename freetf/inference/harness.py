"""A freetf model as a language model of lm-evaluation-harness. Needs the `tasks` extra."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tokenizers import Tokenizer

from freetf.data.chat import PLAIN_TEMPLATE
from freetf.data.prompts import PromptEncoder
from freetf.data.tokenizer import split_at_join
from freetf.distributed import is_first_rank
from freetf.errors import UserError
from freetf.inference.continuations import ContinuationScorer
from freetf.inference.decoding import Sampler
from freetf.inference.generation import Generator
from freetf.inference.steering import draw_codes
from freetf.inference.task_ranks import RankPool
from freetf.model.rng import stream_key
from freetf.model.transformer import FreeTransformer

log = logging.getLogger(__name__)

PARTICLES = 16
THINK_START, THINK_END = "<think>", "</think>"
# What `HarnessModel.incomplete` counts, with the warning for each.
_INCOMPLETE = {
    "truncated": "lost their start to fit {window} tokens: lower num_fewshot, or use a longer context",
    "unfinished_reasoning": "never ended their reasoning: raise think_tokens, or use a longer context",
}


class _Settings(NamedTuple):
    """The generation settings that the prompts of one batch share."""

    max_new_tokens: int
    sampler: Sampler
    stop: tuple[str, ...]
    seed: int


class _Job(NamedTuple):
    """A prompt's ids, and how to continue them."""

    prompt: tuple[int, ...]
    settings: _Settings
    code: int | None


class HarnessModel(LM):
    """The adapter that answers the harness's three kinds of request.

    A model with modes has exact likelihoods. Those of one with an encoder come from a filter of 16
    `particles`, or from an average over `draws`. With `chat`, contexts are read as the model's chat template
    has rendered them. `max_length` shortens its context. An answer begins after the reasoning, which may take
    `think_tokens`; with 0 it is part of the answer. It runs from <think> to </think>, or from the start of
    every answer to a `think_end_token`.
    Under torch.distributed every rank must make the same calls. Each answers its share and returns all the
    answers, so the harness itself sees a single process.
    """

    def __init__(
        self,
        model: FreeTransformer,
        tokenizer: Tokenizer,
        draws: int | None = None,
        batch_size: int = 8,
        seed: int = 0,
        particles: int = 0,
        *,
        chat: bool = False,
        max_length: int | None = None,
        think_end_token: str | None = None,
        think_tokens: int = 4096,
    ) -> None:
        super().__init__()
        if think_tokens < 0:
            raise UserError(f"think_tokens must be 0 or more, not {think_tokens}.")
        if draws is None:
            draws, particles = 1, particles or (PARTICLES if model.config.has_encoder else 0)
        self.repeat = 0  # which try at the same requests this is; each has its own latents and tokens
        self.model, self.tokenizer, self.batch_size, self.seed = model, tokenizer, batch_size, seed
        self.think_end_token, self.think_tokens = think_end_token, think_tokens
        self._scorer = ContinuationScorer(model, draws, batch_size, seed, particles, max_length)
        self.max_length = self._scorer.window
        # A marker's name is that marker, as in the harness's `hf` backend.
        self._encoder = PromptEncoder(model.config, tokenizer, parse_markers=True)
        self.chat, self._chat = chat, self._encoder.chat if chat else None
        end_ids = (self._chat or model.config).end_ids
        generate = partial(_generate, model, tokenizer, end_ids, self.max_length, batch_size)
        self.ranks = RankPool(
            {"scores": self._scorer.scores, "bounds": self._scorer.bounds, "generate": generate},
            sharded=hasattr(model, "unshard"),
        )
        self._ignored: set[str] = set()
        # The numbers of the rows that were not answered in full, by task and by what happened.
        self.incomplete: dict[tuple[str | None, str], set[int | None]] = defaultdict(set)

    @property
    def tokenizer_name(self) -> str:
        """The name that tells cached requests apart, which the harness needs with a chat template."""
        return f"freetf-{stream_key(self.model.config.chat_template or ''):x}"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The rendered chat. Without `add_generation_prompt`, its last message opens the answer."""
        if self._chat is None:
            raise UserError("the tasks ask for a chat template: give HarnessModel chat=True.")
        if add_generation_prompt:
            return self._chat.render(chat_history, generation_prompt=True)
        return self._chat.render(chat_history[:-1], generation_prompt=True) + chat_history[-1]["content"]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """The log-probability of each continuation, and whether it is the greedy one."""
        pairs = [self._encode_pair(*request.args) for request in requests]
        # The last token is only a target, so a window has room for one more.
        self._count("truncated", requests, [len(a) + len(b) > self.max_length + 1 for a, b in pairs])
        # A context's choices stay on one rank, where they share its cache and its cut.
        contexts = [tuple(context[-self.max_length :]) for context, _ in pairs]
        return self.ranks.map("scores", pairs, contexts, "Scoring")

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """A lower bound on each text's log-probability, in expectation; exact without an encoder."""
        (start,), owners, windows = self._encoder.encode(""), [], []
        # The `hf` backend scores a start marker of the model's own as the first token.
        encode = self._encoder.text_ids if self.model.config.start_id is None else self._encoder.encode
        for index, request in enumerate(requests):
            ids = encode(request.args[0])
            for window in get_rolling_token_windows(ids, start, self.max_length, 1):
                owners.append(index)
                windows.append(make_disjoint_window(window))
        bounds = self.ranks.map("bounds", windows, range(len(windows)), "Scoring")
        totals = [0.0] * len(requests)
        for index, bound in zip(owners, bounds, strict=True):
            totals[index] += bound
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Each prompt's continuation, from the end of its reasoning up to the first of its stop strings."""
        window, jobs, cut = self.max_length, [], []
        seed = stream_key(self.seed, "repeat", self.repeat) if self.repeat else self.seed
        seen: Counter[tuple[int, ...]] = Counter()
        for text, options in (request.args for request in requests):
            settings, ids = self._settings(options), self._encode(text) or self._encoder.encode("")
            # A task may ask for more new tokens than a small model's whole context.
            room = max(window - settings.max_new_tokens, (window + 1) // 2)
            prompt = tuple(ids[-room:])
            settings = settings._replace(seed=stream_key(seed, seen[prompt]))
            jobs.append(_Job(prompt, settings, self._code(stream_key(prompt, seen[prompt]))))
            seen[prompt] += 1
            cut.append(len(ids) > room)
        self._count("truncated", requests, cut)
        if self.think_tokens:
            return self._answers(requests, jobs)
        return list(self._generate_all("Generating", dict(enumerate(jobs))).values())

    def _code(self, name: int) -> int | None:
        """A request's mode: a draw from the prior at the first try, and the next code at each later one."""
        if not self.model.config.has_modes:
            return None
        return (draw_codes(self.model, self.seed, [name])[0] + self.repeat) % self.model.config.n_codes

    def _answers(self, requests: list[Instance], jobs: list[_Job]) -> list[str]:
        """The answers that follow the reasoning. Only the rows that reason get the room for it."""
        # Some templates open the reasoning themselves. Otherwise a first try shows whether the model reasons.
        opened = [bool(self.think_end_token) or r.args[0].rstrip().endswith(THINK_START) for r in requests]
        texts = self._generate_all("Generating", {i: job for i, job in enumerate(jobs) if not opened[i]})
        reasoning = {}
        for i, (prompt, settings, code) in enumerate(jobs):
            if opened[i] or texts[i].lstrip().startswith(THINK_START):
                room = settings.max_new_tokens + self.think_tokens
                reasoning[i] = _Job(prompt, settings._replace(max_new_tokens=room, stop=()), code)
        unfinished = [False] * len(jobs)
        for i, text in self._generate_all("Reasoning", reasoning).items():
            _, end, answer = text.partition(self.think_end_token or THINK_END)
            texts[i], unfinished[i] = self._limited(answer.lstrip(), jobs[i].settings), not end
        self._count("unfinished_reasoning", requests, unfinished)
        return [texts[i] for i in range(len(jobs))]

    def _limited(self, answer: str, settings: _Settings) -> str:
        """As much of an answer as the task's limit and stop strings would have let the model write."""
        if len(ids := self._encoder.text_ids(answer)) > settings.max_new_tokens:
            answer = self.tokenizer.decode(ids[: settings.max_new_tokens], skip_special_tokens=False)
        return postprocess_generated_text(answer, list(settings.stop), None)

    def _count(self, what: str, requests: list[Instance], flags: list[bool]) -> None:
        """Notes the flagged requests' rows in `incomplete`, and warns once for a task."""
        for request in compress(requests, flags):
            if (request.task_name, what) not in self.incomplete and is_first_rank():
                problem = _INCOMPLETE[what].format(window=self.max_length)
                log.warning(f"Rows of {request.task_name or 'the task'} {problem}.")
            self.incomplete[request.task_name, what].add(request.doc_id)

    def _generate_all(self, title: str, jobs: dict[int, _Job]) -> dict[int, str]:
        texts = self.ranks.map("generate", list(jobs.values()), list(jobs), title) if jobs else []
        return dict(zip(jobs, texts, strict=True))

    def _settings(self, options: dict[str, Any]) -> _Settings:
        given: dict[str, Any] = dict(normalize_gen_kwargs(options))
        sampled, temperature = given.pop("do_sample"), float(given.pop("temperature", 1.0))
        top_k = max(given.pop("top_k", None) or 0, 0) or None
        sampler = Sampler(temperature if sampled else 0.0, top_k, given.pop("top_p", None))
        settings = _Settings(given.pop("max_gen_toks"), sampler, tuple(given.pop("until")), self.seed)
        for name in given.keys() - self._ignored:
            log.warning("The task's generation setting %s is not supported, and is ignored.", name)
            self._ignored.add(name)
        return settings

    def _encode(self, text: str) -> list[int]:
        """A context's ids. In a chat, the template has written the markers."""
        if self._chat:
            return self._chat.encode_rendered(text)
        return self._encoder.encode(text) if text or self.model.config.bos_id is not None else []

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The ids of a context and of its continuation, which together spell all of both."""
        if not context:
            start, ids = self._encoder.encode(""), self._encoder.text_ids(continuation)
            return start, ids[1:] if ids[:1] == start else ids
        # Tokens begin with their space, so the context's trailing space goes with the continuation. But a
        # model that has its template from freetf's training never learnt to write that template's spaces.
        tuned = self._chat and (self.model.config.chat_prompts or self._chat.source == PLAIN_TEMPLATE)
        text, stem = context + continuation, context if tuned else context.rstrip()
        before, whole = self._encode(stem), self._encode(text)
        kept, ids = len(before), whole[len(before) :]
        if whole[:kept] != before:  # a token spans the join, and would leave some text unscored
            kept, ids = split_at_join(
                self.tokenizer, before, self._encoder.text_ids(text[len(stem) :]), whole
            )
        return before[:kept] or self._encoder.encode(""), ids


def _generate(
    model: FreeTransformer,
    tokenizer: Tokenizer,
    end_ids: list[int],
    window: int,
    batch_size: int,
    jobs: list[_Job],
    on_batch: Callable[[float], object],
) -> list[str]:
    """Each job's text. Jobs with the same settings share batches, the longest prompts first."""
    groups = defaultdict(list)
    for index in sorted(range(len(jobs)), key=lambda index: -len(jobs[index].prompt)):
        groups[jobs[index].settings].append(index)
    texts = [""] * len(jobs)
    for (length, sampler, stops, seed), indices in groups.items():
        generator = Generator(model, tokenizer, sampler, length, end_ids, stops, seed, window)
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            prompts, codes = [list(jobs[i].prompt) for i in batch], [jobs[i].code for i in batch]
            done = generator.complete(prompts, code=codes)
            for index, completion in zip(batch, done, strict=True):
                texts[index] = completion.text
            on_batch(len(batch) / len(jobs))
    return texts
