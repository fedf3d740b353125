"""A model's answers to the prompts of held-out pairs or conversations, whose replies are the references."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from freetf.config.schema import EvalConfig
from freetf.data.chat import scored_replies
from freetf.data.corpus import Corpus, TextCorpus
from freetf.data.prompts import PromptEncoder
from freetf.data.rendering import END_THINK, THINK
from freetf.errors import UserError
from freetf.inference.decoding import Sampler
from freetf.inference.generation import Completion, Generator
from freetf.inference.references import score_answers
from freetf.inference.steering import check_strength
from freetf.inference.task_ranks import RankPool
from freetf.model.config import FreeTransformerConfig
from freetf.model.rng import stream_key
from freetf.model.transformer import FreeTransformer

SAMPLES = 4  # for answers=auto, on a model without modes
MIN_NEW_TOKENS = 32
_NO_PROMPTS = (
    "answers needs prompts with references, and the data has none: give pairs or conversations, "
    "as with data=files data.path=FILE, and if need be data.prompt_field and data.completion_field."
)


@dataclass
class Question:
    """A prompt, with the replies of all the rows that have it."""

    prompt: Any  # a text, or a conversation's turns
    ids: list[int]
    references: list[str] = field(default_factory=list)


class AnswerSuite:
    """The questions of a corpus, and how they are answered. They are read once for all models."""

    def __init__(self, corpus: Corpus, config: FreeTransformerConfig, settings: EvalConfig) -> None:
        check_strength(config, settings.strength)
        self.settings, self.n_codes, self.tokenizer = settings, config.n_codes, corpus.tokenizer
        self.count = settings.answers if isinstance(settings.answers, int) else config.n_codes or SAMPLES
        greedy = settings.temperature is None and self.count <= config.n_codes
        self.sampler = Sampler.of(config, 0.0 if greedy else settings.temperature, None, None)
        self.end_ids = (corpus.chat or config).end_ids
        self.window = min(settings.max_length or config.max_seq_len, config.max_seq_len)

        self.questions = _questions(corpus, config, settings)
        encode = PromptEncoder(config, self.tokenizer).text_ids
        lengths = [max(len(encode(text)) for text in one.references) for one in self.questions]
        self.max_new_tokens = settings.max_new_tokens or max(MIN_NEW_TOKENS, 2 * max(lengths))
        # As in training, a prompt keeps as much of its end as fits beside its reply.
        rooms = [max(self.window - length, (self.window + 1) // 2) for length in lengths]
        self.prompts = [one.ids[-room:] for one, room in zip(self.questions, rooms, strict=True)]

    def run(self, model: FreeTransformer) -> dict[str, Any]:
        """The scores, how the answers were made, and each prompt's row. Every rank must call this."""
        pool = RankPool({"answer": lambda *work: self._answer_all(model, *work)}, sharded=False)
        done = pool.map("answer", self.prompts, range(len(self.prompts)), "Answering")
        rows = [
            {
                "prompt": one.prompt,
                "references": one.references,
                "answers": [self._final_text(one.ids, answer) for answer in answers],
            }
            for one, answers in zip(self.questions, done, strict=True)
        ]
        scores = score_answers(
            [row["answers"] for row in rows],
            [row["references"] for row in rows],
            self.settings.bleu_tokenizer,
        )
        return scores | {
            "prompts": len(rows),
            "answers_per_prompt": self.count,
            "codes": [self._code(number) for number in range(self.count)] if self.n_codes else None,
            "strength": self.settings.strength if self.n_codes else None,
            **asdict(self.sampler),
            "max_new_tokens": self.max_new_tokens,
            "truncated": sum(one.ids != ids for one, ids in zip(self.questions, self.prompts, strict=True)),
            "unfinished": sum(answer.finish != "eos" for answers in done for answer in answers),
            "rows": rows,
        }

    def _code(self, number: int) -> int | None:
        return number % self.n_codes if self.n_codes else None

    def _answer_all(
        self, model: FreeTransformer, prompts: list[list[int]], on_batch: Callable[[float], object]
    ) -> list[list[Completion]]:
        """Each prompt's answers. The longest prompts go first, so that a lack of memory shows at once."""
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        done: list[list[Completion]] = [[] for _ in prompts]
        for start in range(0, len(order), self.settings.batch_size):
            batch = order[start : start + self.settings.batch_size]
            for number in range(self.count):
                answers = self._answer(model, [prompts[index] for index in batch], number)
                for index, answer in zip(batch, answers, strict=True):
                    done[index].append(answer)
                on_batch(len(batch) / len(prompts) / self.count)
        return done

    def _answer(self, model: FreeTransformer, prompts: list[list[int]], number: int) -> list[Completion]:
        """The answer with this number to each prompt. Only the rows that reason get the room for it."""
        settings = self.settings

        def complete(rows: Sequence[int], limit: int) -> dict[int, Completion]:
            seed = stream_key(settings.seed, "answer", number)
            options: dict[str, Any] = {"seed": seed, "window": self.window, "strength": settings.strength}
            generator = Generator(model, self.tokenizer, self.sampler, limit, self.end_ids, **options)
            completions = generator.complete([prompts[row] for row in rows], code=self._code(number))
            return dict(zip(rows, completions, strict=True))

        done = complete(range(len(prompts)), self.max_new_tokens)
        if cut := [i for i, one in done.items() if one.finish == "length" and self._reasons(prompts[i], one)]:
            done |= complete(cut, self.max_new_tokens + settings.think_tokens)
        return list(done.values())

    def _reasons(self, prompt: list[int], answer: Completion) -> bool:
        """Whether the answer begins with reasoning, by the rule of the tasks."""
        ending = self.tokenizer.decode(prompt[-16:], skip_special_tokens=False).rstrip()
        opened = self.settings.think_end_token or ending.endswith(THINK)
        return bool(self.settings.think_tokens and (opened or answer.text.lstrip().startswith(THINK)))

    def _final_text(self, prompt: list[int], answer: Completion) -> str:
        """What the answer says after any reasoning."""
        end = self.settings.think_end_token or END_THINK
        return (answer.text.partition(end)[2] if self._reasons(prompt, answer) else answer.text).strip()


def _questions(corpus: Corpus, config: FreeTransformerConfig, settings: EvalConfig) -> list[Question]:
    """The corpus's first prompts: `limit` of them, or that share."""
    limit, end_think = settings.limit, settings.think_end_token or END_THINK
    found: dict[tuple[int, ...], Question] = {}
    for prompt, ids, reply in _examples(corpus, config):
        if reference := reply.rpartition(end_think)[2].strip():
            found.setdefault(tuple(ids), Question(prompt, ids)).references.append(reference)
    if not found:
        raise UserError(_NO_PROMPTS)
    count = limit and math.ceil(limit if limit >= 1 else limit * len(found))
    return [*found.values()][: int(count or len(found))]


def _examples(corpus: Corpus, config: FreeTransformerConfig) -> Iterator[tuple[Any, list[int], str]]:
    """Each example's prompt, the prompt's ids, and the reply, which in a conversation is the last."""
    if not isinstance(corpus, TextCorpus):
        raise UserError(_NO_PROMPTS)
    plain, rendered = (PromptEncoder(config, corpus.tokenizer, True, markers) for markers in (False, True))
    for encoder, prompt, body in corpus.validation_documents():
        if encoder.kind == "chat" and encoder.chat:
            example = json.loads(body)
            turns = example.pop("messages")
            last = scored_replies(turns, example.pop("first"))[-1]
            yield turns[:last], encoder.chat.prompt(turns[:last], **example), turns[last].get("content", "")
        elif encoder.kind != "pair":
            raise UserError(_NO_PROMPTS)
        elif encoder.chat:
            yield prompt, encoder.chat.prompt([{"role": "user", "content": prompt}]), body
        elif encoder.rendered:  # An answer has no markers, so its reference loses them too.
            yield prompt, rendered.encode(prompt), corpus.tokenizer.decode(rendered.text_ids(body))
        else:
            yield prompt, plain.encode(prompt), body
