"""A model's tokenizer and chat template as other programs need them, and the prompts that check them."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from freetf.data.chat import ChatTemplate
from freetf.data.prompts import PromptEncoder
from freetf.data.tokenizer import bos_processor, plain_copy
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

_TEXT = "It's 1,024.5 km  to Zürich.\n\n\tx_1 = f(a); Привет, 世界! مرحبا नमस्ते 🙂"
_MESSAGES = [
    {"role": "user", "content": "Say 12 in Greek."},
    {"role": "assistant", "content": "δώδεκα"},
    {"role": "user", "content": "And in 日本語?"},
]


@dataclass
class Prompting:
    """How a program that knows nothing of freetf gets the ids that freetf would."""

    tokenizer: Tokenizer  # it puts `bos_id` before a text, and adds nothing else
    template: str  # with its variables inside, but for the names of the two markers below
    bos_id: int | None  # before a text; a conversation has only what the template prints
    eos_id: int | None  # the marker that closes a reply
    end_ids: list[int]  # all that end generation
    text: str
    text_ids: list[int]
    messages: list[dict[str, str]]  # none if the tokenizer has no words for a conversation
    chat_ids: list[int]  # with the generation prompt


def describe_prompting(config: FreeTransformerConfig, tokenizer: Tokenizer) -> Prompting:
    encoder = PromptEncoder(config, tokenizer, raw=True)
    try:
        text, messages = _TEXT, _MESSAGES
        text_ids, chat_ids = encoder.encode(text), encoder.encode(messages)
        end_ids, eos_id = encoder.chat.end_ids, _reply_end(encoder.chat)
    except UserError:
        if config.chat_template is not None:
            raise
        # A tokenizer for some other alphabet, such as the numbers of a run on its user's own loader.
        text, messages = tokenizer.decode(sorted(tokenizer.get_vocab().values())[:16]), []
        text_ids, chat_ids, end_ids, eos_id = encoder.encode(text), [], config.end_ids, config.eos_id
    markers = {"bos_token": config.bos_id, "eos_token": eos_id}
    passed = {name: tokenizer.id_to_token(i) for name, i in markers.items() if i is not None}
    template = _with_variables(encoder.chat, passed)
    leaving = plain_copy(tokenizer)
    leaving.post_processor = None if config.bos_id is None else bos_processor(tokenizer, config.bos_id)
    return Prompting(leaving, template, config.bos_id, eos_id, end_ids, text, text_ids, messages, chat_ids)


def _reply_end(chat: ChatTemplate) -> int | None:
    """The end marker that training puts after a reply. TRL and servers stop only at the tokenizer's EOS."""
    after = chat.render(_MESSAGES[:2]).partition(_MESSAGES[1]["content"])[2]
    return next((i for i in [*chat.encode_rendered(after), *chat.end_ids] if i in chat.end_ids), None)


def _with_variables(chat: ChatTemplate, passed: dict[str, Any]) -> str:
    """The template, behind a line for each variable that it reads and that is not `passed` to it as it is."""
    lines = []
    for name, value in (dict.fromkeys(passed, "") | chat.variables).items():
        if name in chat.source and name.isidentifier() and (name not in passed or passed[name] != value):
            default = "" if name in passed else f"{name} if {name} is defined else "
            lines.append(f"{{% set {name} = {default}{value!r} %}}")
    # Jinja would drop a line break that follows a tag.
    return "".join(lines) + "{{ '' }}" + chat.source if lines else chat.source
