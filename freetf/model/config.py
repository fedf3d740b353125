"""The model's sizes and switches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from freetf.errors import UserError

# The keys that each kind of RoPE scaling cannot do without.
ROPE_SCALINGS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
MAX_BITS = 62  # a code is one int64
MAX_GROUP_BITS = 20
MAX_EXACT_BITS = 4  # each code costs a pass of the second half
MAX_ENCODER_LAYERS = 32
# Beyond these, a tensor's size or a position overflows, or merely counting the weights takes minutes.
MAX_NUMBER = 10**15
_MAX_SIZES = {"vocab_size": 2**24, "n_layers": 2**10, "n_heads": 2**10} | dict.fromkeys(
    ("d_model", "head_dim", "d_ff", "embedding_rank"), 2**20
)
CHAT_FIELDS = ("chat_template", "chat_variables")  # A folder keeps them with the tokenizer.
# With latent_posterior=exact these keep their defaults, and mean nothing.
ENCODER_FIELDS = (
    "latent_groups", "latent_span", "latent_prior", "latent_residual", "encoder_layers", "latent_init",
    "latent_focus", "latent_look_ahead", "free_bits", "free_bits_scope", "kl_floor",
)  # fmt: skip
NEEDS_ENCODER = "needs an encoder, and latent_posterior=exact has none: leave it out"

_BY_POSTERIOR: Any = None  # a default that `__post_init__` replaces
_POSITIVE = (
    "vocab_size", "d_model", "n_layers", "n_heads", "n_kv_heads", "head_dim", "d_ff", "max_seq_len",
    "embedding_rank", "norm_eps", "rope_theta",
)  # fmt: skip
_CHOICES = {
    "latent_posterior": ("encoder", "exact"),
    "latent_init": ("live", "plain", "gated"),
    "latent_prior": ("uniform", "learned"),
    "free_bits_scope": ("token", "sequence"),
}
_SAMPLING_RULES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("0 or more", lambda x: 0 <= x <= MAX_NUMBER),
    "top_k": ("a whole number from 1 on", lambda x: isinstance(x, int) and x >= 1),
    "top_p": ("above 0 and at most 1", lambda x: 0 < x <= 1),
}


@dataclass(kw_only=True)
class FreeTransformerConfig:
    """A model's sizes and switches, its markers, and its defaults for generation."""

    # The decoder
    vocab_size: int = 4096  # rows of the embedding; in training it follows the tokenizer
    d_model: int = 256  # the width of the residual stream
    n_layers: int = 6  # decoder blocks
    n_heads: int = 4  # attention heads
    n_kv_heads: int | None = None  # key and value heads; None: n_heads
    head_dim: int | None = None  # the size of a head; None: d_model / n_heads
    d_ff: int = 704  # the width of the feed-forward layers
    max_seq_len: int = 256  # the longest input; in training it follows data.seq_len
    embedding_rank: int | None = None  # of the factorised embedding; None: a full table
    tie_embeddings: bool = False  # the head shares the embedding's weights
    norm_eps: float = 1e-5  # added to the mean square in each RMSNorm
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys, before RoPE
    qkv_bias: bool = False  # biases on the queries, keys and values
    # with qkv_bias, the first length of the biases that aim block 0's head j at j + 1 positions back
    look_back: float = 0.0
    out_bias: bool = False  # a bias on the attention's output
    mlp_bias: bool = False  # biases in the feed-forward layers
    rope_theta: float = 10000.0  # the base of the rotary frequencies
    rope_scaling: dict[str, Any] | None = None  # linear, llama3 or yarn, with transformers' keys
    nope_layers: list[int] | None = None  # the blocks, from 0, that have no RoPE; None: all have it

    # The latent
    latent_bits: int = _BY_POSTERIOR  # bits of the latent: 16, or 2 with modes; 0: the plain decoder
    latent_posterior: str = "encoder"  # or exact: modes, a few codes of which a whole example has one
    latent_groups: int = 1  # groups of bits, each with a table of its own
    latent_span: int = 1  # positions that share one latent; 0: a sequence, or a masked document
    latent_prior: str = "uniform"  # or learned, which reads the first half's output
    # the block, from 0, that receives the latent, or a share of the depth such as 0.8; None: n_layers / 2
    latent_layer: int | float | None = None
    latent_residual: bool = False  # add the latent to the stream itself, not only to keys and values
    encoder_layers: int = 1  # the encoder's blocks
    latent_init: str = "live"  # live; plain, as in the paper; or gated, for a pretrained decoder
    latent_focus: float = 3.0  # the attention biases' first length on each rotary pair, at head size 16
    latent_look_ahead: int = 1  # encoder head j starts out looking 1 + j * this many positions ahead

    # The KL term of the loss
    free_bits: float = 0.5  # the KL budget, in bits per token
    free_bits_scope: str = "token"  # where the hinge applies: token, or sequence
    kl_floor: float = 0.0  # the KL's weight below the budget: 0 is the paper's hinge, and 1 the ELBO

    # Prompts and generation
    bos_id: int | None = None  # the marker before every document and prompt; it may be eos_id
    eos_id: int | None = None  # the end-of-text id
    stop_ids: list[int] | None = None  # these end generation too, as a chat model's end of turn does
    chat_template: str | None = None  # in Jinja; None: the starting model's, or else a plain default
    chat_variables: dict[str, Any] | None = None  # for the template; None: only the starting model's markers
    chat_prompts: bool = False  # a text prompt is a user's message, as in a chat model tuned on pairs
    sampling: dict[str, Any] | None = None  # the defaults of generation: temperature, top_k and top_p

    # For the model card: the `name`, `family` and `license` of the imported model that this one began as
    base_model: dict[str, str] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.latent_bits is _BY_POSTERIOR:
            self.latent_bits = 2 if self.latent_posterior == "exact" else 16
        # The later checks divide by the sizes, so those come first.
        problems = [*self._size_problems()] or [
            *self._decoder_problems(),
            *self._latent_problems(),
            *self._generation_problems(),
        ]
        if problems:
            raise UserError("impossible model: " + "; ".join(problems))

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def has_modes(self) -> bool:
        """Whether the latent is one of a few codes for a whole example, with an exact posterior."""
        return self.latent_bits > 0 and self.latent_posterior == "exact"

    @property
    def has_encoder(self) -> bool:
        return self.latent_bits > 0 and not self.has_modes

    @property
    def n_codes(self) -> int:
        """How many modes there are; 0 for any other model."""
        return 2**self.latent_bits if self.has_modes else 0

    @property
    def injection_layer(self) -> int | None:
        """Index, from 0, of the block that receives the latent; None for the plain decoder."""
        return self.first_half_layers if self.latent_bits else None

    @property
    def first_half_layers(self) -> int:
        """How many blocks come before the latent, or would in a plain decoder."""
        layer = 0.5 if self.latent_layer is None else self.latent_layer
        return math.floor(round(layer * self.n_layers, 6)) if isinstance(layer, float) else layer

    @property
    def has_independent_latents(self) -> bool:
        """Whether the prior is the paper's: a uniform draw at each position, whatever came before."""
        independent = self.has_encoder and self.latent_span == 1 and self.latent_prior == "uniform"
        return independent or not self.latent_bits

    @property
    def end_ids(self) -> list[int]:
        """Every id that ends generation, `eos_id` first."""
        return [i for i in dict.fromkeys([self.eos_id, *(self.stop_ids or ())]) if i is not None]

    @property
    def start_id(self) -> int | None:
        """`bos_id`, unless that is the end-of-text marker, which stands between documents anyway."""
        return None if self.bos_id == self.eos_id else self.bos_id

    def overridden(self, fields: dict[str, Any]) -> Self:
        """A copy with these fields, in which the template keeps the variables that they do not name.

        Modes that are new to the model start from their own defaults, not from the encoder's settings.
        """
        if fields.get("latent_posterior") == "exact" and not self.has_modes:
            unset = ("latent_bits", *ENCODER_FIELDS)
            fields = {name: getattr(FreeTransformerConfig, name) for name in unset} | fields
        variables = (self.chat_variables or {}) | (fields.get("chat_variables") or {})
        fields = fields | {"chat_variables": variables or None}
        return replace(self, **fields)

    def without_chat(self) -> dict[str, Any]:
        """The fields by name, but for the chat template's, which are long and no part of the network."""
        return {name: value for name, value in asdict(self).items() if name not in CHAT_FIELDS}

    def _size_problems(self) -> Iterator[str]:
        nested = {f"rope_scaling.{key}": value for key, value in (self.rope_scaling or {}).items()}
        for name, value in (vars(self) | nested).items():
            limit = _MAX_SIZES.get(name, MAX_NUMBER)
            if isinstance(value, int | float) and not abs(value) <= limit:
                yield f"{name} must be finite, and at most {limit:,} in size"
            elif name in _POSITIVE and value is not None and not value > 0:
                yield f"{name} must be positive, not {value}"

    def _decoder_problems(self) -> Iterator[str]:
        if self.head_dim is None and self.d_model % self.n_heads:
            yield f"d_model ({self.d_model}) must be a multiple of n_heads ({self.n_heads})"
        elif self.head_size % 2:
            yield f"RoPE needs an even head size, not {self.head_size}: change d_model or n_heads"
        if self.look_back < 0:
            yield f"look_back must not be negative, not {self.look_back}"
        if self.n_heads % self.kv_heads:
            yield f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.kv_heads})"
        if not all(layer in range(self.n_layers) for layer in self.nope_layers or ()):
            yield f"nope_layers ({self.nope_layers}) must be from 0 to {self.n_layers - 1}"
        if (scaling := self.rope_scaling) is not None:
            if (kind := scaling.get("rope_type", "")) not in ROPE_SCALINGS:
                yield f"rope_scaling.rope_type must be one of {list(ROPE_SCALINGS)}, not {kind!r}"
            for key in ROPE_SCALINGS.get(kind, ()):
                if not (isinstance(value := scaling.get(key), int | float) and value > 0):
                    yield f"rope_scaling of type {kind} needs a positive {key}"

    def _latent_problems(self) -> Iterator[str]:
        bits, groups = self.latent_bits, self.latent_groups
        for name, (*others, last) in _CHOICES.items():
            if (value := getattr(self, name)) not in (*others, last) and (bits or name == "latent_posterior"):
                yield f"{name} must be {', '.join(others)} or {last}, not {value!r}"
        # A baseline freezes its first half by the same share.
        if (bits or isinstance(self.latent_layer, float)) and not 0 <= self.first_half_layers < self.n_layers:
            yield (
                f"latent_layer must be a block from 0 to {self.n_layers - 1}, "
                f"or a share of the depth below 1.0, not {self.latent_layer}"
            )
        if bits == 0:
            return
        for name in ENCODER_FIELDS if self.has_modes else ():
            if getattr(self, name) != getattr(FreeTransformerConfig, name):
                yield f"{name} {NEEDS_ENCODER}"
        if self.has_modes and bits > MAX_EXACT_BITS:
            yield f"latent_posterior=exact tries every code: set latent_bits from 1 to {MAX_EXACT_BITS}"
        elif not 0 < bits <= MAX_BITS:
            yield f"latent_bits must be from 0 to {MAX_BITS}, not {bits}"
        elif groups < 1 or bits % groups:
            yield f"latent_groups ({groups}) must be a positive divisor of latent_bits ({bits})"
        elif bits // groups > MAX_GROUP_BITS:
            yield (
                f"a table of 2^{bits // groups} rows is too large: "
                f"raise latent_groups until a group has at most {MAX_GROUP_BITS} bits"
            )
        for name in ("latent_focus", "latent_look_ahead", "free_bits", "latent_span"):
            if (value := getattr(self, name)) < 0:
                yield f"{name} must not be negative, not {value}"
        if not 1 <= self.encoder_layers <= MAX_ENCODER_LAYERS:
            yield f"encoder_layers must be from 1 to {MAX_ENCODER_LAYERS}, not {self.encoder_layers}"
        if not 0 <= self.kl_floor <= 1:
            yield f"kl_floor must be from 0 to 1, not {self.kl_floor}"

    def _generation_problems(self) -> Iterator[str]:
        markers: dict[str, Any] = {
            "eos_id": [self.eos_id],
            "bos_id": [self.bos_id],
            "stop_ids": self.stop_ids or [],
        }
        for name, ids in markers.items():
            if not all(i is None or 0 <= i < self.vocab_size for i in ids):
                yield f"{name} ({getattr(self, name)}) must be below vocab_size ({self.vocab_size})"
        if self.chat_template is not None and "{" not in self.chat_template:
            yield f"chat_template must be the template's own text, not {self.chat_template[:40]!r}"
        base = self.base_model or {}
        if not (isinstance(base, dict) and all(isinstance(value, str) for value in base.values())):
            yield 'base_model must be like {"name": "owner/model", "license": "mit"}'
        for key, value in (self.sampling or {}).items():
            if key not in _SAMPLING_RULES:
                yield f"sampling takes {', '.join(_SAMPLING_RULES)}, not {key!r}"
            elif not (isinstance(value, int | float) and _SAMPLING_RULES[key][1](value)):
                yield f"sampling.{key} must be {_SAMPLING_RULES[key][0]}, not {value!r}"
