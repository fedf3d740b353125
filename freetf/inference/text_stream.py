"""Turning tokens into text as they are drawn."""

import itertools
import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_BROKEN = "\ufffd"


class TextStream:
    """The text after a prompt. A character that has been decoded whole never changes.

    Tokens wait until they end on a whole character, and are then decoded behind the previous such group,
    since some decoders drop a text's first space. tokenizers' DecodeStream does the same, but raises when a
    model draws a stray byte, and cannot give what is still waiting when the text ends.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer, self._previous = tokenizer, prompt
        self._waiting: list[int] = []
        self._settled = self._unsettled = ""
        self._count = 0

    def text(self, tokens: list[int]) -> str:
        """Of all `tokens` so far, which extend those of the last call. A cut character ends it as U+FFFD."""
        for token in tokens[self._count :]:
            self._waiting.append(token)
            self._unsettled = self._decode_waiting()
            if not self._unsettled.endswith(_BROKEN):
                self._settled += self._unsettled
                self._previous, self._waiting, self._unsettled = self._waiting, [], ""
        self._count = len(tokens)
        return self._settled + self._unsettled

    def _decode_waiting(self) -> str:
        before, whole = self._decode(self._previous), self._decode(self._previous + self._waiting)
        if whole.startswith(before) and _BROKEN not in whole[len(before) :]:
            return whole[len(before) :]
        # For one bad byte, a byte-fallback decoder gives up on the whole run of byte tokens around it.
        names = (self._tokenizer.id_to_token(token) or "" for token in self._waiting)
        if run := [int(m[1], 16) for m in itertools.takewhile(bool, map(_BYTE_TOKEN.fullmatch, names)) if m]:
            rest = self._decode(self._waiting)[len(self._decode(self._waiting[: len(run)])) :]
            return bytes(run).decode(errors="replace") + rest
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._waiting)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)
