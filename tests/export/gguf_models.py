"""Tiny models of each family, with tokenizers and chat templates of the kinds that the real ones have."""

import json
from dataclasses import replace

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import freetf
from freetf.data.tokenizer import find_eos, train_bpe

TEXTS = [
    "She'll pay 12345.67 for 1,024 nails,  won't she?\n\n\tThey're THERE'S  (x_1 + y_22) = f(a);\r\n",
    "Grüße aus Zürich! Привет, мир. 你好，世界。مرحبا بالعالم नमस्ते दुनिया δώδεκα 🙂👍🏽",  # noqa: RUF001
    "the theory of the other thing is that there is another 2024 in 100200300   ",
]
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = TURNS + "{% if add_generation_prompt and enable_thinking %}Let me see.\n{% endif %}"
MARKED = TURNS.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
HEADINGS = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def with_bos(tokenizer, bos):
    marker = (bos, tokenizer.token_to_id(bos))
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[marker])
    return tokenizer


def byte_level(digits=None, ignore_merges=False, normalizer=None):
    """`digits` is how the pattern of Llama 3 and Qwen groups them. Without it, this is SmolLM2's kind."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    first = pre_tokenizers.Digits(individual_digits=True)
    if digits is not None:
        first = pre_tokenizers.Split(Regex(SPLIT.replace("DIGITS", digits)), "isolated")
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=digits is None)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([first, last]), decoders.ByteLevel()
    tokenizer.normalizer = normalizer
    trainer = trainers.BpeTrainer(vocab_size=420, initial_alphabet=last.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["nails"])
    return tokenizer


def sentencepiece(scheme):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXTS[::2], trainers.BpeTrainer(vocab_size=120, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab, merges = {token: i for i, token in enumerate(tokens)}, list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(tokens[:3])
    return with_bos(tokenizer, "<s>")


# Each one's tokenizer, chat template, class in transformers, settings there, and settings in freetf.
IMPORTS = {
    "llama3": lambda: (
        with_bos(byte_level("{1,3}", ignore_merges=True), "<s>"),
        "{{ bos_token }}{{ date_string if date_string is defined else '1 May' }}" + TURNS,
        "Llama",
        {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
        {"sampling": {"temperature": 0.6, "top_p": 0.9}},
    ),
    "llama2": lambda: (
        sentencepiece("first"),
        HEADINGS,
        "Llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
        {},
    ),
    "smollm2": lambda: (byte_level(), TURNS, "Llama", {"tie_word_embeddings": True}, {"latent_layer": 0}),
    "mistral": lambda: (
        sentencepiece("first"),
        INSTRUCTIONS,
        "Mistral",
        {"sliding_window": None, "head_dim": 32},
        {"latent_layer": 1},
    ),
    "qwen2": lambda: (
        byte_level("", normalizer=normalizers.NFC()),
        TURNS,
        "Qwen2",
        {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}},
        {},
    ),
    "qwen3": lambda: (
        byte_level("", normalizer=normalizers.NFC()),
        THINKING,
        "Qwen3",
        {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.5}},
        {},
    ),
    "smollm3": lambda: (byte_level("{1,3}"), MARKED, "SmolLM3", {"pad_token_id": None}, {}),
}
MODES = {"latent_posterior": "exact", "latent_bits": 1}


def stirred(model, tokenizer):
    """The model with every parameter random, norms and biases too, and with codes that matter.

    It writes only words, since llama-server refuses to send what is not UTF-8, and trims a reply.
    """
    words = torch.tensor([tokenizer.decode([i]).encode().isalnum() for i in range(model.config.vocab_size)])
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name), 0.15)
        if model.config.has_modes:
            model.modes.scale.fill_(6)
        model.head_factors(torch.zeros(model.config.d_model))[1][~words] *= 0.2
    return model.eval(), tokenizer


def imported(name, folder, **overrides):
    """A model with modes, imported from one of transformers that is written to `folder`."""
    tokenizer, template, family, theirs, ours = IMPORTS[name]()
    config = getattr(transformers, f"{family}Config")(
        vocab_size=tokenizer.get_vocab_size() + 7,
        hidden_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=72,
        max_position_embeddings=256,
        bos_token_id=tokenizer.token_to_id("<s>"),
        eos_token_id=tokenizer.token_to_id("</s>"),
        **theirs,
    )
    getattr(transformers, f"{family}ForCausalLM")(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    model, tokenizer = freetf.from_pretrained(folder, **MODES | ours | overrides)
    return stirred(model, tokenizer)


def from_scratch(tokenizer=None, **overrides):
    """A model as training on plain text leaves it: every prompt follows the end-of-text marker."""
    tokenizer = tokenizer or train_bpe(TEXTS, 400)
    eos = find_eos(tokenizer, None)
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "d_model": 64, "n_layers": 4, "d_ff": 96}
    config = freetf.FreeTransformerConfig(**sizes | MODES, bos_id=eos, eos_id=eos)
    return stirred(freetf.FreeTransformer(replace(config, **overrides)), tokenizer)
