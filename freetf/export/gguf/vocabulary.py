"""A tokenizer and a chat template as llama.cpp takes them.

llama.cpp does not read a tokenizer.json. It has two kinds of BPE and a list of pre-tokenizers built in, so a
tokenizer is either one of those or cannot be exported.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer, normalizers

from freetf.data.chat import ChatTemplate
from freetf.errors import UserError
from freetf.export.decoder import Decoder

_SPACE = "\u2581"  # as SentencePiece writes it
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# llama.cpp's names, by the steps that split a text and by whether a word of the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
_NO_MERGE = "none none"  # llama.cpp wants at least one merge. This one never applies.
_MAX_END_IDS = 3  # of text, of turn and of message


@dataclass
class Vocabulary:
    """The tokenizer's part of a GGUF file."""

    tokens: list[str]
    types: list[TokenType]
    merges: list[tuple[str, str]]
    pre_tokenizer: str | None  # None for SentencePiece's kind
    bos_id: int
    end_ids: list[int]
    template: str
    # llama.cpp applies these two to texts and conversations alike, and freetf need not.
    adds_bos: bool
    adds_space: bool  # at the start, and after each marker
    text_start: str = ""  # what a text prompt must therefore begin with, to get freetf's ids
    chats_alike: bool = True  # whether a conversation gets freetf's ids
    notes: list[str] = field(default_factory=list)  # for the user, on where llama.cpp differs

    def add_to(self, writer: GGUFWriter) -> None:
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.pre_tokenizer)
            writer.add_token_merges([" ".join(pair) for pair in self.merges] or [_NO_MERGE])
        else:  # This kind merges the pair whose result has the highest score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in self.tokens])
        writer.add_add_space_prefix(self.adds_space)
        writer.add_bos_token_id(self.bos_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        roles = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, end_id in zip(roles, self.end_ids, strict=False):
            add(end_id)
        writer.add_chat_template(self.template)


def read_vocabulary(decoder: Decoder) -> Vocabulary:
    """The model's vocabulary. Raises a UserError if llama.cpp would give its texts other ids."""
    prompting = decoder.prompting
    spec = json.loads(prompting.tokenizer.to_str())
    pre_tokenizer = _pre_tokenizer(spec)
    end_ids = [i for i in dict.fromkeys([prompting.eos_id, *prompting.end_ids]) if i is not None]
    if not 1 <= len(end_ids) <= _MAX_END_IDS:
        raise _refusal(f"has {len(end_ids)} end markers, and a GGUF file names 1 to {_MAX_END_IDS}")

    # Rows of the embedding past these tokens only pad it. freetf never draws them, so they are left out.
    names = {i: token for token, i in prompting.tokenizer.get_vocab().items()}
    types = dict.fromkeys(names, TokenType.NORMAL)
    if pre_tokenizer is None:
        types |= {i: TokenType.BYTE for i, token in names.items() if token in _BYTES}
    types |= {
        t["id"]: TokenType.CONTROL if t["special"] else TokenType.USER_DEFINED for t in spec["added_tokens"]
    }
    vocabulary = Vocabulary(
        tokens=[names.get(i, f"<unused {i}>") for i in range(max(names) + 1)],
        types=[types.get(i, TokenType.UNUSED) for i in range(max(names) + 1)],
        merges=[(left, right) for left, right in spec["model"]["merges"]],
        pre_tokenizer=pre_tokenizer,
        bos_id=end_ids[0] if prompting.bos_id is None else prompting.bos_id,  # or llama.cpp would pick one
        end_ids=end_ids,
        template=_template(decoder),
        adds_bos=prompting.bos_id is not None,
        adds_space=pre_tokenizer is None and _adds_space(spec),
    )
    _settle_start(vocabulary, decoder, spec)
    if spec["normalizer"] == {"type": "NFC"}:
        vocabulary.notes.append("llama.cpp does not normalise Unicode, as this tokenizer does: send it NFC.")
    return vocabulary


def _refusal(fault: str) -> UserError:
    return UserError(
        f"llama.cpp cannot tokenize as this model does, whose tokenizer {fault}. Use --format transformers."
    )


def _pre_tokenizer(spec: dict[str, Any]) -> str | None:
    """llama.cpp's name for a byte-level BPE's pre-tokenizer, or None for a BPE of SentencePiece's kind."""
    model = spec["model"]
    if model["type"] != "BPE":
        raise _refusal(f"is of the kind {model['type']}, not BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise _refusal(f"sets {option}")
    for token in spec["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            raise _refusal(f"looks at the spaces around {token['content']!r}")
    normalising, splitting = _steps(spec["normalizer"]), _steps(spec["pre_tokenizer"])
    if not any(step["type"] == "ByteLevel" for step in splitting):
        _require_sentencepiece(model, normalising, splitting)
        return None
    if normalising not in ([], [{"type": "NFC"}]):
        raise _refusal("has a normalizer")
    if name := _PRE_TOKENIZERS.get((tuple(map(_step_name, splitting)), model["ignore_merges"])):
        return name
    raise _refusal("splits words otherwise than GPT-2's, SmolLM2's, Llama 3's and Qwen's do")


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer's or pre-tokenizer's steps, out of any sequences."""
    if part is None or part["type"] != "Sequence":
        return [] if part is None else [part]
    members = part["normalizers" if "normalizers" in part else "pretokenizers"]
    return [step for member in members for step in _steps(member)]


def _step_name(step: dict[str, Any]) -> str:
    """The step as `_PRE_TOKENIZERS` names it."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return "words" if splits else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "unknown"


def _require_sentencepiece(
    model: dict[str, Any], normalising: list[dict[str, Any]], splitting: list[dict[str, Any]]
) -> None:
    """Refuses all but a BPE that marks spaces, merges over the whole text, and falls back to bytes."""
    match normalising, splitting:
        case [], [{"type": "Metaspace", "replacement": mark, "split": splits}] if mark == _SPACE:
            # To split before each space changes nothing, unless a token spans one.
            alike = not (splits and any(_SPACE in "".join(pair)[1:] for pair in model["merges"]))
        case _:
            alike = not splitting and normalising in ([_MARK_SPACES], [_PREPEND_SPACE, _MARK_SPACES])
    if not alike or model["ignore_merges"]:
        raise _refusal("is neither byte-level nor of SentencePiece's kind")
    if not (model["byte_fallback"] and model["vocab"].keys() >= _BYTES):
        raise _refusal("lacks tokens for bytes")


def _adds_space(spec: dict[str, Any]) -> bool:
    """Whether a tokenizer of SentencePiece's kind puts a space before a text."""
    first = [*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])][0]
    return first == _PREPEND_SPACE or first.get("prepend_scheme", "never") != "never"


def _template(decoder: Decoder) -> str:
    """The chat template, behind freetf's values of the variables that llama.cpp passes by itself."""
    prompting = decoder.prompting
    chat = ChatTemplate.of(decoder.config, prompting.tokenizer)
    names = ["bos_token", "eos_token", "date_string", "datetime"]
    if chat.prompt(prompting.messages, variables={"enable_thinking": True}) != prompting.chat_ids:
        names.append("enable_thinking")  # otherwise a request may choose
    values = {name: repr(chat.variables[name]) if name in chat.variables else "undefined" for name in names}
    settings = [f"{{% set {name} = {value} %}}" for name, value in values.items() if name in chat.source]
    return "".join([*settings, "{{ '' }}", prompting.template])  # a tag would swallow a line end after it


def _settle_start(vocabulary: Vocabulary, decoder: Decoder, spec: dict[str, Any]) -> None:
    """Sets what llama.cpp adds to a prompt: as conversations need it if the model has a template of its own.

    Other models keep what their texts need.
    """
    prompting, spaced = decoder.prompting, vocabulary.adds_space
    adds_bos = vocabulary.adds_bos and prompting.chat_ids[0] == prompting.bos_id
    adds_space, lead = _chat_spacing(decoder, spec) if spaced else (False, "")
    if decoder.config.chat_template is None:
        vocabulary.chats_alike = (adds_bos, adds_space) == (vocabulary.adds_bos, spaced)
        if not vocabulary.chats_alike:
            vocabulary.notes.append(
                "This model continues texts: a conversation gets other ids than in freetf."
            )
        return
    if adds_space is None:
        raise _refusal("puts a space after some of the chat template's markers, and none after others")
    if lead:
        vocabulary.template = "{{ ' ' }}" + vocabulary.template
    if vocabulary.adds_bos and not adds_bos:
        vocabulary.text_start = vocabulary.tokens[vocabulary.bos_id]
    if spaced and not adds_space:
        vocabulary.text_start += " "
    vocabulary.adds_bos, vocabulary.adds_space = adds_bos, adds_space
    if vocabulary.text_start:
        vocabulary.notes.append(f"Begin a prompt that is no conversation with {vocabulary.text_start!r}.")


def _chat_spacing(decoder: Decoder, spec: dict[str, Any]) -> tuple[bool | None, str]:
    """The `adds_space`, and the text before the template, that give freetf's ids. None if nothing does."""
    prompting = decoder.prompting
    text = ChatTemplate.of(decoder.config, prompting.tokenizer).render(prompting.messages, None, True)
    markers = [token | {"normalized": False} for token in spec["added_tokens"]]
    theirs = Tokenizer.from_str(json.dumps(spec | {"added_tokens": markers, "pre_tokenizer": None}))
    for adds_space, lead in ((True, ""), (False, ""), (False, " ")):
        steps = [normalizers.Prepend(_SPACE if adds_space else ""), normalizers.Replace(" ", _SPACE)]
        theirs.normalizer = normalizers.Sequence(steps)
        if theirs.encode(lead + text, add_special_tokens=False).ids == prompting.chat_ids:
            return adds_space, lead
    return None, ""
