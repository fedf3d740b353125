"""Chat templates: a conversation's ids, and which of them the assistant wrote."""

import bisect
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers, pre_tokenizers

from freetf.data.cache_folder import digest
from freetf.data.tokenizer import plain_copy
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

Messages = Sequence[Mapping[str, Any]]

PLAIN_TEMPLATE = r"""{{- bos_token or '' }}
{%- if tools %}
    {{- 'Tools:\n' + tools | tojson + '\n\n' }}
{%- endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first }}
        {{- 'Call: ' + (call.function or call) | tojson }}
    {%- endfor %}
    {{- (eos_token or '' if message.role == 'assistant' else '') + '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:\n' }}
{%- endif %}
"""
# What a template that prints the date is told in training. Today's would change the tokens every night.
_TRAINING_DATE = datetime(2025, 1, 1)
# The renderer takes no functions, so a macro hides its own.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{c}', '{_TRAINING_DATE:%{c}}')" for c in [*"aAbBdeFHIjmMpSyYzZ", "-d", "-m"])
    + " }}{% endmacro %}{{ '' }}"
)
# Unicode keeps these two for a program's own use. The first splits a marker that must stay text.
_BREAK, _PROBE = "\ufdd0", "\ufdd1"
_PROBE_TURN = {"role": "assistant", "content": _PROBE}


class ChatTemplate:
    """A Jinja `source` (None: the plain default) with its `variables`, such as `bos_token`.

    Its ids are those of transformers' `apply_chat_template`, but a marker within a message stays text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None,
        variables: Mapping[str, Any] | None,
        end_ids: Sequence[int],
        start_id: int | None = None,
        today: bool = False,
    ) -> None:
        self._tokenizer, self._given_ends = _chat_copy(tokenizer, end_ids), list(end_ids)
        usual = {"bos_token": start_id, "eos_token": next(iter(end_ids), None)}
        self.source = source or PLAIN_TEMPLATE
        stopped = not today and "strftime_now" in self.source
        self._program = _STOPPED_CLOCK * stopped + self.source
        names = {name: tokenizer.id_to_token(i) for name, i in usual.items() if i is not None}
        self.variables: dict[str, Any] = {**names, **(variables or {})}
        added = self._tokenizer.get_added_tokens_decoder()
        self._markers = {i: token.content for i, token in added.items() if token.special or i in end_ids}
        # Each match is a marker's first character alone, so that markers which overlap are all found.
        heads = [f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in self._markers.values()]
        self._marker_heads = re.compile("|".join(heads) or "(?!)")

    @classmethod
    def of(cls, config: FreeTransformerConfig, tokenizer: Tokenizer, today: bool = True) -> Self:
        """A model's own template. Without `today`, one that prints the date prints that of training."""
        source, variables = config.chat_template, config.chat_variables
        return cls(tokenizer, source, variables, config.end_ids, config.start_id, today)

    @cached_property
    def end_ids(self) -> list[int]:
        """The ids that end a turn: the model's end markers, and the marker that follows a reply."""
        text = self._render([{"role": "user", "content": "?"}, _PROBE_TURN], None)
        after = self.encode_rendered(text.partition(_PROBE)[2].lstrip())[:1]
        return list(dict.fromkeys([*self._given_ends, *(i for i in after if i in self._markers)]))

    @property
    def digest(self) -> str:
        """Stands for all that decides a conversation's ids, but for the tokenizer."""
        return digest(self.source, self.variables, sorted(self.end_ids))

    def describe(self, tools: bool) -> str:
        """For the summary of data, which may come with `tools`."""
        whose = "freetf's plain default" if self.source == PLAIN_TEMPLATE else "the model's own"
        return whose + ", which leaves out the rows' tools" * (tools and "tools" not in self.source)

    def kept_in(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        """The config of a model that is trained with this template, and so must answer and stop by it."""
        stop_ids = config.stop_ids if {*self.end_ids} <= {*config.end_ids} else self.end_ids
        return replace(config, chat_template=self.source, chat_variables=self.variables, stop_ids=stop_ids)

    def render(self, messages: Messages, tools: Any = None, generation_prompt: bool = False) -> str:
        """The text for `encode_rendered`."""
        return self._render(self._escape(messages), self._escape(tools), generation_prompt)

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of a text in which the template's markers are tokens."""
        return self._encode(text).ids

    def prompt(
        self, messages: Messages, tools: Any = None, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids after which the assistant's next turn begins. `variables` go before the model's."""
        return self.encode_rendered(self._given(variables).render(messages, tools, generation_prompt=True))

    def encode(
        self,
        messages: Messages,
        tools: Any = None,
        first: int = 0,
        variables: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], np.ndarray]:
        """(n,) ids, and (n,) flags that are True on the assistant's turns from message `first` on."""
        if variables:
            return self._given(variables).encode(messages, tools, first)
        if "tool_calls" not in self.source and any(turn.get("tool_calls") for turn in messages):
            raise UserError("the chat template would leave out the tool calls: use a template that has them.")
        messages, tools = self._escape(messages), self._escape(tools)
        text = self._render(messages, tools)
        encoding = self._encode(text)
        ids, ends = encoding.ids, np.array([end for _, end in encoding.offsets])
        closers = np.flatnonzero(np.isin(ids, self.end_ids))
        scored = np.zeros(len(ids), dtype=bool)
        for start, limit in self._replies(messages, tools, text, first):
            low, high = np.searchsorted(ends, [start, limit], side="right")
            closer = closers[closers >= low][:1]
            scored[low : closer[0] + 1 if len(closer) and closer[0] < high else high] = True
        if not scored[1:].any():
            raise UserError("the chat template leaves out the assistant's turns: use another template.")
        return ids, scored

    def _given(self, variables: Mapping[str, Any] | None) -> Self:
        other = copy.copy(self)
        other.variables = self.variables | self._escape(variables or {})
        return other

    def _replies(self, messages: Messages, tools: Any, text: str, first: int) -> Iterator[tuple[int, int]]:
        """Where in `text` each reply starts, and where it stops if no end marker comes sooner.

        Few templates have generation tags, and those that do disagree on whether a turn's header is in them.
        """
        for i, message in enumerate(messages):
            if i < first or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            limit = len(text)
            if not self._closes_turns and i + 1 < len(messages):
                limit = _shared(text, self._render(messages[: i + 1], tools))
            if i and text.startswith(before := self._render(messages[:i], tools, generation_prompt=True)):
                yield len(before), limit
                continue
            # The template writes a turn otherwise once it is past. So a probe stands in for this reply.
            later = next((j for j in range(i, len(messages)) if messages[j]["role"] == "user"), len(messages))
            probed = self._render([*messages[:i], _PROBE_TURN, *messages[later:]], tools)
            before, found, _ = probed.partition(_PROBE)
            if found:
                yield _shared(text, before), limit

    @cached_property
    def _closes_turns(self) -> bool:
        """Whether an end marker follows every reply, and not only the last."""
        question = {"role": "user", "content": _PROBE}
        between = self._render([question, _PROBE_TURN, question], None).split(_PROBE)[2:3]
        return any(i in self.end_ids for i in self.encode_rendered("".join(between).lstrip())[:1])

    def _render(self, messages: Messages, tools: Any, generation_prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        try:
            return render_jinja_template(
                [[{key: value for key, value in turn.items() if value is not None} for turn in messages]],
                tools=tools,
                chat_template=self._program,
                add_generation_prompt=generation_prompt,
                **self.variables,
            )[0][0]
        except Exception as error:  # A template is a program, and can fail in any way.
            roles = ", ".join(str(turn.get("role")) for turn in messages[:8])
            raise UserError(
                f"the chat template refuses a conversation with the roles {roles[:200]!r}: "
                f"{str(error)[:200]!r}. Change the conversation, or the template."
            ) from error

    def _encode(self, text: str) -> Encoding:
        try:
            return self._tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:  # tokenizers raises a bare Exception
            raise UserError(
                f"the tokenizer cannot encode {text[:40]!r}: use valid UTF-8, in the tokenizer's alphabet."
            ) from error

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marker_heads.sub(rf"\g<0>{_BREAK}", value.replace(_PROBE, ""))
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(inner) for key, inner in value.items()}
        return [self._escape(inner) for inner in value] if isinstance(value, list | tuple) else value


def _shared(text: str, other: str) -> int:
    """The length of the beginning that both have."""
    return bisect.bisect(range(1, len(other) + 1), False, key=lambda n: not text.startswith(other[:n]))


def _chat_copy(tokenizer: Tokenizer, end_ids: Sequence[int]) -> Tokenizer:
    """A copy that looks for markers first, and then drops _BREAK."""
    copy = plain_copy(tokenizer)
    copy.encode_special_tokens = False
    copy.post_processor = None  # It may trim the offsets.
    added = copy.get_added_tokens_decoder()
    copy.add_special_tokens([name for i in end_ids if i not in added and (name := copy.id_to_token(i))])
    if any(token.special and token.normalized for token in added.values()):  # found after the normalizer
        steps = [pre_tokenizers.Split(_BREAK, "removed"), copy.pre_tokenizer]
        copy.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    else:
        steps = [normalizers.Replace(_BREAK, ""), copy.normalizer]
        copy.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return copy
