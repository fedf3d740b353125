"""A freetf model as a language model of lm-evaluation-harness. Needs the `tasks` extra."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tokenizers import Tokenizer

from freetf.data.chat import ChatTemplate
from freetf.data.tokenizer import plain_copy, split_at_join
from freetf.errors import UserError
from freetf.inference.continuations import ContinuationScorer
from freetf.inference.generation import Writer
from freetf.inference.sampling import Sampler
from freetf.model.noise import stream_key
from freetf.model.transformer import FreeTransformer
from freetf.progress import counting
from freetf.ranks import rank_and_size

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
OnBatch = Callable[[float], object]  # takes the share of the work just done


class _Settings(NamedTuple):
    """What the prompts of one batch share."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    stop: tuple[str, ...]
    seed: int


class HarnessModel(LM):
    """Answers the harness's three kinds of request; `draws` is the number of latent sequences in a score.

    With `particles`, a particle filter over the continuation gives both kinds of likelihood. With `chat`,
    contexts are read as the model's chat template has rendered them. `max_length` shortens its context.
    Under torch.distributed every rank must make the same calls. Each answers its share and returns all the
    answers, so the harness itself sees a single process.
    """

    def __init__(
        self,
        model: FreeTransformer,
        tokenizer: Tokenizer,
        draws: int = 1,
        batch_size: int = 8,
        seed: int = 0,
        particles: int = 0,
        *,
        chat: bool = False,
        max_length: int | None = None,
    ) -> None:
        super().__init__()
        self.model, self.batch_size, self.seed = model, batch_size, seed
        self._scorer = ContinuationScorer(model, draws, batch_size, seed, particles, max_length)
        self.max_length = self._scorer.window
        # A copy, which reads a special token's name as that token, as the harness's `hf` backend does.
        self.tokenizer = plain_copy(tokenizer)
        self.tokenizer.encode_special_tokens = False
        self._start = next(iter(self.tokenizer.encode("").ids), model.config.eos_id)
        self._start_text = None if self._start is None else self.tokenizer.id_to_token(self._start)
        self._ignored: set[str] = set()
        self._chat = ChatTemplate.of(model.config, tokenizer) if chat else None

    @property
    def tokenizer_name(self) -> str:
        """Tells cached requests apart, which the harness asks for with a chat template."""
        return f"freetf-{stream_key(self.model.config.chat_template or ''):x}"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt` the last message is the start of the answer, and is left open."""
        if self._chat is None:
            raise UserError("the tasks ask for a chat template: give HarnessModel chat=True.")
        if add_generation_prompt:
            return self._chat.render(chat_history, generation_prompt=True)
        return self._chat.render(chat_history[:-1], generation_prompt=True) + chat_history[-1]["content"]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """The log-probability of each continuation, and whether it is the greedy one."""
        pairs = [self._encode_pair(*request.args) for request in requests]
        # A context's choices stay on one rank, where they share its cache and its cut.
        contexts = [tuple(context[-self.max_length :]) for context, _ in pairs]
        return list(self._share("Scoring", self._scorer.scores, pairs, contexts))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """A lower bound on each text's log-probability, in expectation; exact without a latent."""
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids, (start,) = self._encode(request.args[0], document=True), self._document_start()
            for window in get_rolling_token_windows(ids, start, self.max_length, 1):
                owners.append(index)
                windows.append(make_disjoint_window(window))
        if self._scorer.particles:
            scores = self._share("Scoring", self._scorer.scores, windows, range(len(windows)))
            bounds = [score.log_probability for score in scores]
        else:
            bounds = self._share("Scoring", self._scorer.bounds, windows, range(len(windows)))
        totals = [0.0] * len(requests)
        for index, bound in zip(owners, bounds, strict=True):
            totals[index] += bound
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Each prompt's continuation, up to the first of its stop strings."""
        window, jobs = self.max_length, []
        repeats: Counter[tuple[int, ...]] = Counter()
        for text, options in (request.args for request in requests):
            settings = self._settings(options)
            # A task may ask for more new tokens than a small model's whole context.
            room = max(window - settings.max_new_tokens, (window + 1) // 2)
            prompt = tuple(self._encode(text) or self._document_start())[-room:]
            jobs.append((prompt, settings._replace(seed=stream_key(self.seed, repeats[prompt]))))
            repeats[prompt] += 1
        return self._share("Generating", self._generate, jobs, range(len(jobs)))

    def _generate(self, jobs: list[tuple[tuple[int, ...], _Settings]], on_batch: OnBatch) -> list[str]:
        groups = defaultdict(list)
        for index in sorted(range(len(jobs)), key=lambda index: -len(jobs[index][0])):
            groups[jobs[index][1]].append(index)
        texts = [""] * len(jobs)
        ends = (self._chat or self.model.config).end_ids
        for (length, temperature, top_k, top_p, stops, seed), indices in groups.items():
            sampler = Sampler(temperature, top_k, top_p)
            writer = Writer(self.model, self.tokenizer, sampler, length, ends, stops, seed, self.max_length)
            for start in range(0, len(indices), self.batch_size):
                batch = indices[start : start + self.batch_size]
                done = writer.complete([list(jobs[index][0]) for index in batch])
                for index, completion in zip(batch, done, strict=True):
                    texts[index] = completion.text
                on_batch(len(batch) / len(jobs))
        return texts

    def _settings(self, options: dict[str, Any]) -> _Settings:
        given: dict[str, Any] = dict(normalize_gen_kwargs(options))
        sampled, temperature = given.pop("do_sample"), float(given.pop("temperature", 1.0))
        settings = _Settings(
            max_new_tokens=given.pop("max_gen_toks"),
            temperature=temperature if sampled else 0.0,
            top_k=max(given.pop("top_k", None) or 0, 0) or None,
            top_p=given.pop("top_p", None),
            stop=tuple(given.pop("until")),
            seed=self.seed,
        )
        for name in given.keys() - self._ignored:
            log.warning("The task's generation setting %s is not supported, and is ignored.", name)
            self._ignored.add(name)
        return settings

    def _share(
        self,
        label: str,
        work: Callable[[list[Item], OnBatch], Sequence[Result]],
        items: list[Item],
        keys: Sequence[Hashable],
    ) -> list[Result]:
        """The results of `work` for all items, spread over the ranks. Items with one key stay together."""
        rank, ranks = rank_and_size()
        # The ranks of a sharded model must run the same passes, so each of them does everything.
        ranks = 1 if hasattr(self.model, "unshard") else ranks
        owner = {key: number % ranks for number, key in enumerate(dict.fromkeys(keys))}
        mine = [index for index, key in enumerate(keys) if owner[key] == rank % ranks]
        part: Any
        try:
            with counting(label, total=1) as advance:
                part = dict(zip(mine, work([items[i] for i in mine], advance), strict=True))
        except (UserError, RuntimeError, MemoryError) as error:
            if ranks == 1:
                raise
            part = error  # all ranks raise it, or the others would wait for this one
        parts = [part] * ranks
        if ranks > 1:
            dist.all_gather_object(parts, part)
        for part in parts:
            if isinstance(part, Exception):
                raise part
        return [parts[owner[key]][index] for index, key in enumerate(keys)]

    def _encode(self, text: str, marked: bool = True, document: bool = False) -> list[int]:
        """The text's ids; if `marked`, behind whatever marker the tokenizer starts a text with."""
        if self._chat and not document:  # the template has written the markers
            return self._chat.encode_rendered(text)
        marked = marked and not (self._start_text and text.startswith(self._start_text))
        try:
            encoding = self.tokenizer.encode(text, add_special_tokens=marked)
        except Exception as error:  # tokenizers raises a bare Exception
            raise UserError(
                f"this model's tokenizer cannot encode {text[:40]!r}: choose a task in its alphabet."
            ) from error
        ids, added = encoding.ids, encoding.special_tokens_mask
        # A marker that the tokenizer appends would end the text before its continuation.
        return ids[: len(ids) - added[::-1].index(0)] if 0 in added else ids[:1]

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if not context:
            start, ids = self._document_start(), self._encode(continuation, marked=False)
            return start, ids[1:] if ids[:1] == start else ids
        # Tokens begin with their space, so the context's trailing space goes with the continuation.
        text, stem = context + continuation, context.rstrip()
        before, whole = self._encode(stem), self._encode(text)
        if whole[: len(before)] == before:
            return before or self._document_start(), whole[len(before) :]
        # A token spans the join, and cutting at the context's length would leave some text unscored.
        apart = self._encode(text[len(stem) :], marked=False)
        kept, ids = split_at_join(self.tokenizer, before, apart, whole)
        return before[:kept] or self._document_start(), ids

    def _document_start(self) -> list[int]:
        if self._start is None:
            raise UserError("this model has no end-of-text marker to start from: choose a task with prompts.")
        return [self._start]
