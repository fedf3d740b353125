"""The ids of a prompt, which are those that stand before a reply or a document in training."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from freetf.data.chat import ChatTemplate, Messages
from freetf.data.readers.records import read_prompt
from freetf.data.tokenizer import encode_text, parsing_markers
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

Prompt = str | Messages | Sequence[int]

_CUT_TOKENS = 1000  # more tokens than a text can gain by being cut short


@dataclass
class PromptEncoder:
    """Turns a model's prompts into ids.

    A conversation goes through the chat template, and so does a text if the model has `chat_prompts`. Any
    other text follows `bos_id`. A list of ids is taken as it is.
    """

    config: FreeTransformerConfig
    tokenizer: Tokenizer
    raw: bool = False  # a text is never a user's message
    parse_markers: bool = False  # a text is already rendered: it is raw, and a marker's name is that marker

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate.of(self.config, self.tokenizer)

    def is_chat(self, prompt: Prompt) -> bool:
        """Whether the prompt is answered through the chat template."""
        if isinstance(prompt, str):
            return self.config.chat_prompts and not (self.raw or self.parse_markers)
        return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)

    def end_ids(self, prompts: Sequence[Prompt]) -> list[int]:
        """The ids that end what follows these prompts."""
        return (self.chat if any(map(self.is_chat, prompts)) else self.config).end_ids

    def encode(self, prompt: Any, limit: int | None = None, **template: Any) -> list[int]:
        """The prompt's ids, of which there may be at most `limit`. `template`: tools and variables."""
        if self.is_chat(prompt):
            text = self.chat.render(_messages(prompt), generation_prompt=True, **template)
            ids = self._encode_bounded(self.chat.encode_rendered, text, limit)
        elif isinstance(prompt, str):
            ids = self._with_bos(self._encode_bounded(self.text_ids, prompt, limit))
        else:
            ids = self._valid_ids(prompt)
        if limit is not None and len(ids) > limit:
            raise self._too_long(str(len(ids)))
        return ids

    def text_ids(self, text: str) -> list[int]:
        """The ids of a text alone, with no marker before it."""
        try:
            text.encode()
            return encode_text(self._text_tokenizer, [text])[0]
        except UnicodeEncodeError as error:
            raise UserError("the text is not valid UTF-8: convert it.") from error
        except Exception as error:  # tokenizers raises a bare Exception
            raise UserError(
                f"this model's tokenizer cannot encode {text[:40]!r}: use its own characters."
            ) from error

    @cached_property
    def _text_tokenizer(self) -> Tokenizer:
        return parsing_markers(self.tokenizer) if self.parse_markers else self.tokenizer

    def _valid_ids(self, given: Any) -> list[int]:
        try:
            ids = [operator.index(number) for number in given]
        except TypeError as error:
            raise UserError(
                f"a prompt is a text, a list of ids or a list of messages, not {given!r:.40}. "
                "Put a single conversation or list of ids into a list of prompts."
            ) from error
        if not all(0 <= number < self.config.vocab_size for number in ids):
            raise UserError(f"an id is outside 0 to {self.config.vocab_size - 1}: use the model's tokenizer.")
        return ids

    def _with_bos(self, ids: list[int]) -> list[int]:
        """The ids behind `bos_id`. Without one, an empty text is the start of a document."""
        bos_id, eos_id = self.config.bos_id, self.config.eos_id
        if bos_id is not None and not (self.parse_markers and ids[:1] == [bos_id]):
            return [bos_id, *ids]
        if ids:
            return ids
        if eos_id is None:
            raise UserError(
                "this model has no end-of-text marker to start from: give a prompt that it can encode."
            )
        return [eos_id]

    def _encode_bounded(self, encode: Callable[[str], list[int]], text: str, limit: int | None) -> list[int]:
        """The text's ids. A vast text is refused by its beginning: tokenizing takes 300 bytes a character."""
        size = len(text) if limit is None else 4 * (limit + _CUT_TOKENS)
        while limit is not None and size < len(text):
            if len(encode(text[:size])) > limit + _CUT_TOKENS:
                raise self._too_long(f"over {limit + _CUT_TOKENS:,}")
            size *= 2
        return encode(text)

    def _too_long(self, count: str) -> UserError:
        context = self.config.max_seq_len
        return UserError(f"the text has {count} tokens, and the model's context holds {context}: shorten it.")


def _messages(prompt: str | Messages) -> Messages:
    """A text as a user's message, or a conversation's turns as training reads them."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    conversation = read_prompt({"messages": list(prompt)}, "a prompt")
    assert not isinstance(conversation, str)
    return conversation["messages"]


def completion_ids(tokenizer: Tokenizer, prompt: str, completion: str) -> list[int]:
    """The ids that spell a completion after its prompt's own ids, even where a token would span the join."""
    before, whole = encode_text(tokenizer, [prompt, prompt + completion])
    if whole[: len(before)] == before:
        return whole[len(before) :]
    (apart,) = encode_text(tokenizer, [completion])
    if tokenizer.decode(before + apart) == tokenizer.decode(whole):
        return apart
    # This tokenizer puts a space before any text. A line end takes that space, and merges with nothing.
    line_end, joined = encode_text(tokenizer, ["\n", "\n" + completion])
    return joined[len(line_end) :] if joined[: len(line_end)] == line_end else apart
