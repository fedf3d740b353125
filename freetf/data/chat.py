"""Chat templates: a conversation's ids, and which of them the assistant wrote."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer, normalizers, pre_tokenizers

from freetf.data.cache import digest
from freetf.data.rendering import (
    END_THINK,
    REASONING,
    THINK,
    Messages,
    Render,
    Rendering,
    loss_error,
    reasoning_of,
)
from freetf.data.tokenizer import plain_copy
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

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
_FIXED_DATE_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{c}', '{_TRAINING_DATE:%{c}}')" for c in [*"aAbBdeFHIjmMpSyYzZ", "-d", "-m"])
    + " }}{% endmacro %}{{ '' }}"
)
# Unicode keeps these two for a program's own use. The first splits a marker that must stay text. The second
# stands in for a reply, and as a token it keeps a reply from merging with its prompt.
_BREAK, _PROBE = "\ufdd0", "\ufdd1"
_PROBE_TURN = {"role": "assistant", "content": _PROBE}


class ChatTemplate:
    """A chat template: Jinja `source` (None: the plain default) with `variables`, such as `bos_token`.

    Its ids are those of transformers' `apply_chat_template`, but a marker within a message stays text, the
    last reply follows the prompt that generation gives it, and a turn that would be lost is an error.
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
        self.tally = Counter[str]()  # what `encode` has let pass, in the summary's words
        self._tokenizer, self._given_ends = _chat_copy(tokenizer, end_ids), list(end_ids)
        usual = {"bos_token": start_id, "eos_token": next(iter(end_ids), None)}
        self.source = source or PLAIN_TEMPLATE
        fixed_date = not today and "strftime_now" in self.source
        self._program = _FIXED_DATE_MACRO + self.source if fixed_date else self.source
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
        text = self._render([{"role": "user", "content": "?"}, _PROBE_TURN])
        after = self.encode_rendered(text.partition(_PROBE)[2].lstrip())[:1]
        return list(dict.fromkeys([*self._given_ends, *(i for i in after if i in self._markers)]))

    @property
    def digest(self) -> str:
        """A hash of all that decides a conversation's ids, except the tokenizer."""
        return digest(self.source, self.variables, sorted(self.end_ids))

    def describe(self) -> str:
        return "freetf's plain default" if self.source == PLAIN_TEMPLATE else "the model's own"

    @cached_property
    def _drops_tools(self) -> bool:
        """Whether the template ignores the tools that a conversation offers."""
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        offered = [{"type": "function", "function": function, **function}]
        with suppress(UserError):  # A template that refuses these tools does read them.
            return _PROBE not in self._render([{"role": "user", "content": "?"}], True, tools=offered)
        return False

    def apply_to_config(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        """The config of a model that is trained with this template, and so must answer and stop by it."""
        stop_ids = config.stop_ids if {*self.end_ids} <= {*config.end_ids} else self.end_ids
        return replace(config, chat_template=self.source, chat_variables=self.variables, stop_ids=stop_ids)

    def render(
        self,
        messages: Messages,
        tools: Any = None,
        generation_prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text for `encode_rendered`. The `variables` of a conversation override the model's."""
        render, messages = self._bind(messages, tools, variables)
        return _prompt(render, messages).text if generation_prompt else render(messages, False)

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of a text in which the template's markers are tokens."""
        return self._encode(text.replace(_PROBE, "")).ids

    def prompt(
        self, messages: Messages, tools: Any = None, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids after which the assistant's next turn begins."""
        return self.encode_rendered(self.render(messages, tools, True, variables))

    def encode(
        self,
        messages: Messages,
        tools: Any = None,
        first: int = 0,
        variables: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], np.ndarray]:
        """(n,) ids, and their (n,) loss mask, which is True on the replies from message `first` on."""
        render, messages = self._bind(messages, tools, variables)
        if (replies := scored_replies(messages, first)) == [0]:  # There is no prompt to follow.
            whole = Rendering(render, messages, False)
            whole.require_complete()
            return self._encode_whole(whole, replies)

        *earlier, last = replies
        prompt = _prompt(render, messages[:last])
        whole, start, thought = _last_reply(render, messages, last, prompt.text)
        asked = self._encode(prompt.text)
        ids, ends = self._continue(prompt.text, asked.ids, thought + whole.text[start:])
        # `ends` count from the reply's start, and `whole` has its own positions.
        scored = self._loss_mask(ids, ends + start - len(thought), whole, [last], start - len(thought))
        self.tally["earlier replies whose reasoning the template leaves out"] += len(prompt.losses)
        if earlier and earlier[0] and not prompt.text.startswith(render(prompt.messages[: earlier[0]], True)):
            self.tally["conversations whose earlier replies the template prompts otherwise"] += 1
        return asked.ids + ids, np.append(
            self._loss_mask(asked.ids, _token_ends(asked), prompt, earlier), scored
        )

    def _encode_whole(self, rendering: Rendering, replies: list[int]) -> tuple[list[int], np.ndarray]:
        """The ids of a rendering as it stands, and their loss mask."""
        encoding = self._encode(rendering.text)
        return encoding.ids, self._loss_mask(encoding.ids, _token_ends(encoding), rendering, replies)

    def _continue(self, prompt: str, prompt_ids: list[int], reply: str) -> tuple[list[int], np.ndarray]:
        """The ids of `reply` as they follow `prompt_ids`, and where in `reply` each ends."""
        encoding = self._encode(prompt + reply)
        if encoding.ids[: (count := len(prompt_ids))] != prompt_ids:  # A token spans both.
            prompt, count = prompt + _PROBE, count + 1
            encoding = self._encode(prompt + reply)
        return encoding.ids[count:], _token_ends(encoding)[count:] - len(prompt)

    def _loss_mask(
        self, ids: list[int], ends: np.ndarray, text: Rendering, replies: list[int], start: int | None = None
    ) -> np.ndarray:
        """(n,) bools, True on each reply up to its end marker. `ends` has each id's end in `text`."""
        closers = np.flatnonzero(np.isin(ids, self.end_ids))
        scored = np.zeros(len(ids), dtype=bool)
        for i in replies:
            places = [text.reply_start(i) if start is None else start, *text.turn_gap(i)]
            low, said, limit = np.searchsorted(ends, places, side="right")
            closer = closers[np.searchsorted(closers, max(low, said)) :][:1]
            if not (len(closer) and closer[0] < limit):
                limit = np.searchsorted(ends, text.turn_end(i), side="right")
            scored[low : closer[0] + 1 if len(closer) and closer[0] < limit else limit] = True
        return scored

    def _bind(
        self, messages: Messages, tools: Any, variables: Mapping[str, Any] | None
    ) -> tuple[Render, Messages]:
        """The function that renders turns of this conversation, and its turns as that takes them."""
        if tools and self._drops_tools:
            raise loss_error("the row's tools")
        turns = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
        render = partial(self._render, tools=self._escape(tools), variables=self._escape(variables))
        return render, self._escape(turns)

    def _render(
        self,
        messages: Messages,
        generation_prompt: bool = False,
        tools: Any = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        try:
            return render_jinja_template(
                [[dict(turn) for turn in messages]],
                tools=tools,
                chat_template=self._program,
                add_generation_prompt=generation_prompt,
                **{**self.variables, **(variables or {})},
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
        """The value with _BREAK inside each marker that its strings spell, so that they stay text."""
        if isinstance(value, str):
            return self._marker_heads.sub(rf"\g<0>{_BREAK}", value.replace(_PROBE, ""))
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(inner) for key, inner in value.items()}
        return [self._escape(inner) for inner in value] if isinstance(value, list | tuple) else value


def scored_replies(messages: Messages, first: int) -> list[int]:
    """The indices of the assistant's turns from `first` on, except those of weight 0."""
    turns = list(enumerate(messages))[first:]
    if replies := [i for i, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]:
        return replies
    raise UserError("there is no reply to score: add an assistant's turn.")


def _prompt(render: Render, messages: Messages) -> Rendering:
    """The messages with the generation prompt. They may lose their reasoning, and nothing else."""
    prompt = Rendering.best_spelling(render, messages, True)
    prompt.require_complete()
    return prompt


def _last_reply(render: Render, messages: Messages, i: int, prompt: str) -> tuple[Rendering, int, str]:
    """Reply `i` as it follows its `prompt`: a rendering, its start there, and a thought to put before it."""
    whole = Rendering.best_spelling(render, messages, False)
    follows, lost = whole.text.startswith(prompt), (i, REASONING) in whole.losses
    if i + 1 < len(messages) and (whole.losses or not follows):  # The later turns teach nothing.
        return _last_reply(render, messages[: i + 1], i, prompt)
    whole.require_complete(i)
    start, alike = (len(prompt), True) if follows else whole.prompt_end(i)
    if not prompt.rstrip().endswith(THINK):
        if lost:
            raise loss_error(f"{REASONING} of the last reply")
        if not alike and whole.has_reasoning(i):
            raise UserError(
                "the chat template's prompt leaves no room for the last reply's reasoning. Turn its thinking "
                "on, as with +model.chat_variables.enable_thinking=true, or remove the reasoning."
            )
        return whole, start, ""
    if not lost and (alike or END_THINK in whole.text[start:]):
        return whole, start, ""
    # The prompt opens a thought, which the template leaves out of a finished reply.
    inline = re.match(rf"(?s)\s*(?:{THINK}\s*)?(.*{END_THINK}\s*)?", messages[i].get("content", ""))
    beside = f"{reasoning_of(messages[i]).strip()}\n{END_THINK}\n\n"
    answer = whole.text[start:].lstrip().removeprefix(END_THINK).lstrip()
    return whole, len(whole.text) - len(answer), (inline and inline[1]) or beside


def _token_ends(encoding: Encoding) -> np.ndarray:
    return np.array([end for _, end in encoding.offsets], dtype=int)


def _chat_copy(tokenizer: Tokenizer, end_ids: Sequence[int]) -> Tokenizer:
    """A copy of the tokenizer that looks for markers first, and then drops _BREAK."""
    copy = plain_copy(tokenizer)
    copy.encode_special_tokens = False
    copy.post_processor = None  # It may trim the offsets.
    added = copy.get_added_tokens_decoder()
    copy.add_special_tokens([name for i in end_ids if i not in added and (name := copy.id_to_token(i))])
    copy.add_tokens([AddedToken(_PROBE, normalized=False)])
    if any(token.special and token.normalized for token in added.values()):  # found after the normalizer
        steps = [pre_tokenizers.Split(_BREAK, "removed"), copy.pre_tokenizer]
        copy.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    else:
        steps = [normalizers.Replace(_BREAK, ""), copy.normalizer]
        copy.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return copy
