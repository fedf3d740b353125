"""The model's sizes and switches."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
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
MAX_ENCODER_LAYERS = 32
# Beyond these, a tensor's size or a position overflows, or merely counting the weights takes minutes.
MAX_NUMBER = 10**15
_MAX_SIZES = {"vocab_size": 2**24, "n_layers": 2**10, "n_heads": 2**10} | dict.fromkeys(
    ("d_model", "head_dim", "d_ff", "embedding_rank"), 2**20
)
CHAT_FIELDS = ("chat_template", "chat_variables")  # A folder keeps them with the tokenizer.


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


@dataclass
class FreeTransformerConfig:
    """Everything that defines a model; docs/model.md explains each field."""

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
    rope_theta: float = 10000.0  # the base of the rotary frequencies
    rope_scaling: dict[str, Any] | None = None  # linear, llama3 or yarn, with transformers' keys
    qkv_bias: bool = False  # biases on the queries, keys and values
    out_bias: bool = False  # a bias on the attention's output
    mlp_bias: bool = False  # biases in the feed-forward layers
    latent_bits: int = 16  # bits of the latent at each position; 0: the plain decoder
    latent_groups: int = 1  # groups of bits, each with a table of its own
    latent_init: str = "live"  # live; plain, as in the paper; or gated, for a pretrained decoder
    latent_residual: bool = False  # add the latent to the stream itself, not only to keys and values
    latent_focus: float = 3.0  # the attention biases' first length on each rotary pair, at head size 16
    latent_look_ahead: int = 1  # encoder head j starts out looking 1 + j * this many positions ahead
    free_bits: float = 0.5  # the KL budget, in bits per token
    free_bits_scope: str = "token"  # where the hinge applies: token, or sequence
    eos_id: int | None = None  # the end-of-text id
    stop_ids: list[int] | None = None  # these end generation too, as a chat model's end of turn does
    chat_template: str | None = None  # in Jinja; None: the starting model's, or else a plain default
    chat_variables: dict[str, Any] | None = None  # for the template; None: only the starting model's markers
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys, before RoPE
    nope_layers: list[int] | None = None  # the blocks, from 0, that have no RoPE; None: all have it
    latent_span: int = 1  # positions that share one latent; 0: a sequence, or a masked document
    latent_prior: str = "uniform"  # or learned, which reads the first half's output
    latent_layer: int | None = None  # the block, from 0, that receives the latent; None: n_layers / 2
    encoder_layers: int = 1  # the encoder's blocks
    kl_floor: float = 0.0  # the KL's weight below the budget: 0 is the paper's hinge, and 1 the ELBO
    bos_id: int | None = None  # the marker before every document and prompt; it may be eos_id
    chat_prompts: bool = False  # a text prompt is a user's message, as in a chat model tuned on pairs
    sampling: dict[str, Any] | None = None  # the defaults of generation: temperature, top_k and top_p

    def __post_init__(self) -> None:
        problems = self._vast_numbers() or self._size_problems()
        problems = problems or self._shape_problems() + self._latent_problems() + self._sampling_problems()
        if problems:
            raise UserError("impossible model: " + "; ".join(problems))

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def injection_layer(self) -> int | None:
        """Index, from 0, of the block that receives the latent; None for the plain decoder."""
        return self.first_half_layers if self.latent_bits else None

    @property
    def first_half_layers(self) -> int:
        """How many blocks come before the latent, or would in a plain decoder."""
        return self.n_layers // 2 if self.latent_layer is None else self.latent_layer

    @property
    def has_independent_latents(self) -> bool:
        """Whether the prior is the paper's: a uniform draw at each position, whatever came before."""
        return not self.latent_bits or (self.latent_span == 1 and self.latent_prior == "uniform")

    @property
    def end_ids(self) -> list[int]:
        """Every id that ends generation, `eos_id` first."""
        return [i for i in dict.fromkeys([self.eos_id, *(self.stop_ids or ())]) if i is not None]

    @property
    def start_id(self) -> int | None:
        """`bos_id`, unless that is the end-of-text marker, which stands between documents anyway."""
        return None if self.bos_id == self.eos_id else self.bos_id

    def overridden(self, fields: dict[str, Any]) -> Self:
        """A copy with these fields, in which the template keeps the variables that they do not name."""
        variables = (self.chat_variables or {}) | (fields.get("chat_variables") or {})
        fields = fields | {"chat_variables": variables or None}
        return replace(self, **fields)

    def without_chat(self) -> dict[str, Any]:
        """The fields by name, but for the chat template's, which are long and no part of the network."""
        return {name: value for name, value in asdict(self).items() if name not in CHAT_FIELDS}

    def delay_problems(self, key: str, delay: int) -> list[str]:
        """What speaks against keeping the latent from so many positions of each span."""
        span = self.latent_span or self.max_seq_len
        problem = f"{key} ({delay}) leaves the latent none of a span's {span} positions"
        return [f"{problem}: lower it, or raise latent_span"] if self.latent_bits and delay >= span else []

    def _vast_numbers(self) -> list[str]:
        nested = {f"rope_scaling.{key}": value for key, value in (self.rope_scaling or {}).items()}
        return [
            f"{name} must be finite, and at most {limit:,} in size"
            for name, value in (vars(self) | nested).items()
            if isinstance(value, int | float)
            and not abs(value) <= (limit := _MAX_SIZES.get(name, MAX_NUMBER))
        ]

    def _sampling_problems(self) -> list[str]:
        rules: dict[str, tuple[str, Callable[[float], bool]]] = {
            "temperature": ("0 or more", lambda x: 0 <= x <= MAX_NUMBER),
            "top_k": ("a whole number from 1 on", lambda x: isinstance(x, int) and x >= 1),
            "top_p": ("above 0 and at most 1", lambda x: 0 < x <= 1),
        }
        problems = []
        for key, value in (self.sampling or {}).items():
            if key not in rules:
                problems.append(f"sampling takes {', '.join(rules)}, not {key!r}")
            elif not (isinstance(value, int | float) and rules[key][1](value)):
                problems.append(f"sampling.{key} must be {rules[key][0]}, not {value!r}")
        return problems

    def _size_problems(self) -> list[str]:
        sizes = (
            "vocab_size", "d_model", "n_layers", "n_heads", "n_kv_heads", "head_dim", "d_ff",
            "max_seq_len", "embedding_rank", "norm_eps", "rope_theta",
        )  # fmt: skip
        return [
            f"{name} must be positive, not {value}"
            for name in sizes
            if (value := getattr(self, name)) is not None and not value > 0
        ]

    def _shape_problems(self) -> list[str]:
        problems = []
        if self.head_dim is None and self.d_model % self.n_heads:
            problems.append(f"d_model ({self.d_model}) must be a multiple of n_heads ({self.n_heads})")
        elif self.head_size % 2:
            problems.append(f"RoPE needs an even head size, not {self.head_size}: change d_model or n_heads")
        if self.n_heads % self.kv_heads:
            problems.append(f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.kv_heads})")
        for name in ("eos_id", "bos_id"):
            if (marker := getattr(self, name)) is not None and not 0 <= marker < self.vocab_size:
                problems.append(f"{name} ({marker}) must be below vocab_size ({self.vocab_size})")
        if not all(0 <= i < self.vocab_size for i in self.stop_ids or ()):
            problems.append(f"stop_ids ({self.stop_ids}) must be below vocab_size ({self.vocab_size})")
        if not all(layer in range(self.n_layers) for layer in self.nope_layers or ()):
            problems.append(f"nope_layers ({self.nope_layers}) must be from 0 to {self.n_layers - 1}")
        if self.chat_template is not None and "{" not in self.chat_template:
            problems.append(f"chat_template must be the template's own text, not {self.chat_template[:40]!r}")
        if self.rope_scaling is not None:
            kind = self.rope_scaling.get("rope_type")
            if kind not in ROPE_SCALINGS:
                problems.append(f"rope_scaling.rope_type must be one of {list(ROPE_SCALINGS)}, not {kind!r}")
            elif missing := [
                key for key in ROPE_SCALINGS[kind] if not _is_positive(self.rope_scaling.get(key))
            ]:
                problems.append(f"rope_scaling of type {kind} needs a positive {', '.join(missing)}")
        return problems

    def _latent_problems(self) -> list[str]:
        bits, groups = self.latent_bits, self.latent_groups
        if bits == 0:
            return []
        problems = []
        if not 0 < bits <= MAX_BITS:
            problems.append(f"latent_bits must be from 0 to {MAX_BITS}, not {bits}")
        elif groups < 1 or bits % groups:
            problems.append(f"latent_groups ({groups}) must be a positive divisor of latent_bits ({bits})")
        elif bits // groups > MAX_GROUP_BITS:
            problems.append(
                f"a table of 2^{bits // groups} rows is too large: "
                f"raise latent_groups until a group has at most {MAX_GROUP_BITS} bits"
            )
        if self.latent_init not in ("live", "plain", "gated"):
            problems.append(f"latent_init must be live, plain or gated, not {self.latent_init!r}")
        problems += [
            f"{name} must not be negative, not {getattr(self, name)}"
            for name in ("latent_focus", "latent_look_ahead", "free_bits", "latent_span")
            if getattr(self, name) < 0
        ]
        if self.free_bits_scope not in ("token", "sequence"):
            problems.append(f"free_bits_scope must be token or sequence, not {self.free_bits_scope!r}")
        if self.latent_prior not in ("uniform", "learned"):
            problems.append(f"latent_prior must be uniform or learned, not {self.latent_prior!r}")
        if self.first_half_layers not in range(self.n_layers):
            problems.append(f"latent_layer must be from 0 to {self.n_layers - 1}, not {self.latent_layer}")
        if not 1 <= self.encoder_layers <= MAX_ENCODER_LAYERS:
            problems.append(
                f"encoder_layers must be from 1 to {MAX_ENCODER_LAYERS}, not {self.encoder_layers}"
            )
        if not 0 <= self.kl_floor <= 1:
            problems.append(f"kl_floor must be from 0 to 1, not {self.kl_floor}")
        return problems
