"""What earlier versions made of a user's files and conversations."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from freetf.data.chat import ChatTemplate
from freetf.data.readers import changes_in_reading as changes_in_reading
from freetf.data.readers import earlier_signature as earlier_signature


class UncheckedChatTemplate(ChatTemplate):
    """Takes the template's text as it comes, as runs of version 2 did."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None,
        variables: Mapping[str, Any] | None,
        end_ids: Sequence[int],
        start_id: int | None = None,
    ) -> None:
        super().__init__(tokenizer, source, variables, end_ids, start_id, checked=False)
