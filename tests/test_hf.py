import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import freetf
import freetf.hf
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError

PROMPTS = ["a", "hello", "hello world"]
MODES = {"latent_posterior": "exact", "latent_bits": 2}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}


def opened(folder, **settings):
    """A model, the same through transformers, and its tokenizer through transformers."""
    sizes = {"vocab_size": 320, "d_model": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "d_ff": 32}
    defaults = {"max_seq_len": 32, "latent_bits": 6, "eos_id": 256}
    model = freetf.FreeTransformer(freetf.FreeTransformerConfig(**sizes | defaults | settings)).eval()
    freetf.save(model, byte_tokenizer(), folder)
    wrapped = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, wrapped, transformers.AutoTokenizer.from_pretrained(folder)


def seeded(call, *arguments, **options):
    torch.manual_seed(1)
    return call(*arguments, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"latent_bits": 0},
        {"embedding_rank": 8, "tie_embeddings": True, "rope_scaling": YARN, "rope_theta": 50.0},
        {"qk_norm": True, "nope_layers": [1]},
    ],
)
def test_logits_equal_the_models_and_survive_save_pretrained(tmp_path, settings):
    model, wrapped, tokenizer = opened(tmp_path / "a", **settings)
    tokens = torch.randint(256, (2, 9))
    expected = seeded(model, tokens)
    torch.testing.assert_close(seeded(wrapped, tokens, labels=tokens).logits, expected.logits)
    torch.testing.assert_close(wrapped(tokens, codes=expected.codes, return_dict=False)[0], expected.logits)

    wrapped.save_pretrained(tmp_path / "b")
    tokenizer.save_pretrained(tmp_path / "b")
    for again in (
        freetf.load(tmp_path / "b")[0],
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b"),
    ):
        torch.testing.assert_close(again(tokens, codes=expected.codes).logits, expected.logits)


@pytest.mark.parametrize("design", [{}, {"latent_prior": "learned"}, {"latent_span": 4}], ids=str)
@pytest.mark.parametrize("use_cache", [False, True])
def test_without_labels_no_logit_depends_on_a_later_token(tmp_path, design, use_cache):
    _, wrapped, _ = opened(tmp_path, **design)
    for parameter in wrapped.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    tokens = torch.randint(256, (8, 12))
    other = torch.cat([tokens[:, :6], torch.randint(256, (8, 6))], 1)

    def early(ids, **options):
        return seeded(wrapped, ids, use_cache=use_cache, **options).logits[:, :6]

    assert torch.equal(early(tokens), early(other))
    assert not torch.equal(early(tokens, labels=tokens), early(other, labels=other))


@pytest.mark.parametrize(
    "design",
    [{}, {"free_bits_scope": "sequence", "kl_floor": 0.3}, {"latent_span": 4}, {"latent_bits": 0}],
    ids=str,
)
def test_in_training_mode_the_loss_is_the_free_bits_objective(tmp_path, design):
    model, wrapped, _ = opened(tmp_path, free_bits=8, **design)
    tokens = torch.randint(256, (2, 12))
    labels = torch.where(torch.arange(12) < 5, -100, tokens)
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    bound = seeded(wrapped, tokens, labels=labels).loss
    loss = seeded(wrapped.train(), tokens, labels=labels).loss
    torch.testing.assert_close(loss, seeded(model, tokens, targets, budgeted=targets != -100).loss)
    assert (loss < bound) == bool(model.config.latent_bits)


def test_freetf_loads_a_sharded_folder(tmp_path):
    model, wrapped, tokenizer = opened(tmp_path / "a")
    wrapped.save_pretrained(tmp_path / "b", max_shard_size="20KB")
    tokenizer.save_pretrained(tmp_path / "b")
    torch.testing.assert_close(freetf.load(tmp_path / "b")[0].state_dict(), model.state_dict())
    next(tmp_path.glob("b/model-00002-*")).unlink()
    with pytest.raises(UserError, match="model-00002"):
        freetf.load(tmp_path / "b")


def test_a_tensor_that_the_file_lacks_is_an_error(tmp_path):
    opened(tmp_path)
    assert not transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1][
        "missing_keys"
    ]
    weights = load_file(tmp_path / "model.safetensors")
    del weights["table.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lack table\.weight"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_and_a_tokenizer_that_are_saved_apart_open(tmp_path):
    _, wrapped, tokenizer = opened(tmp_path / "a", bos_id=256)
    wrapped.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.bos_token_id == 256
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer")("a").input_ids == [256, 97]


def test_damaged_weights_are_refused_and_weights_saved_over_them_open(tmp_path):
    wrapped, path = opened(tmp_path / "a")[1], tmp_path / "b" / "model.safetensors"
    shutil.copytree(tmp_path / "a", path.parent)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(UserError, match="does not match its checksum"):
        transformers.AutoModelForCausalLM.from_pretrained(path.parent)
    wrapped.save_pretrained(path.parent)
    torch.testing.assert_close(freetf.load(path.parent)[0].state_dict(), wrapped.state_dict())


def test_the_tokenizer_pads_on_the_left_with_the_marker(tmp_path):
    batch = opened(tmp_path)[2](["a", "bc"], padding=True)
    assert dict(batch) == {"input_ids": [[256, 97], [98, 99]], "attention_mask": [[0, 1], [1, 1]]}


def test_the_template_gets_the_models_variables(tmp_path):
    tokenizer = opened(tmp_path, chat_template="{{ voice }}", chat_variables={"voice": "low"})[2]
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "low"
    assert tokenizer.apply_chat_template(chat, tokenize=False, voice="high") == "high"


def test_the_loss_charges_the_whole_kl_of_real_positions(tmp_path):
    model, wrapped, tokenizer = opened(tmp_path, free_bits=8)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    tokens, labels = batch["input_ids"], batch["input_ids"].clone()
    labels[2, :6] = -100
    targets = labels.roll(-1, 1)
    targets[:, -1] = -100
    out = seeded(model, tokens, targets, mask=batch["attention_mask"])
    loss = seeded(wrapped, **batch, labels=labels).loss
    assert out.kl[1:].sum() > 0.1  # the first row has nothing to predict
    torch.testing.assert_close(loss, (out.ce.sum() + out.kl[1:].sum()) / 9)
    loss.backward()
    assert all(parameter.grad is not None for parameter in wrapped.parameters())
    with pytest.raises(UserError, match="not a likelihood"):
        wrapped(tokens, labels=labels, codes=out.codes)


@pytest.mark.parametrize("bits", [0, 6])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}], ids=str
)
def test_generate_draws_each_latent_once_with_or_without_a_cache(tmp_path, options, bits):
    model, wrapped, tokenizer = opened(tmp_path, latent_bits=bits)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    options = options | {"max_new_tokens": 6, "min_new_tokens": 6}
    passes = []
    with wrapped.network.register_forward_hook(lambda _, inputs, out: passes.append(out)):
        cached = seeded(wrapped.generate, **batch, **options)
        plain = seeded(wrapped.generate, **batch, **options, use_cache=False)
    assert torch.equal(cached, plain)
    assert [out.codes.shape[1] for out in passes] == [11, 1, 1, 1, 1, 1, 11, 12, 13, 14, 15, 16]
    assert [out.bit_logits is not None for out in passes] == [bits > 0, *[False] * 5] * 2
    codes = torch.cat([out.codes for out in passes[:6]], 1)
    assert all(torch.equal(out.codes, codes[:, : out.codes.shape[1]]) for out in passes[6:])

    if "num_beams" in options:
        assert torch.equal(codes[0::3], codes[2::3])
        return
    copies = len(cached) // 3
    assert not (bits and torch.equal(codes[0, 11:], codes[1, 11:]))
    logits = torch.cat([out.logits for out in passes[:6]], 1)
    for row, tokens in enumerate(cached):
        start = 11 - len(PROMPTS[row // copies])
        alone = model(tokens[None, start:-1], codes=codes[None, row, start:]).logits
        torch.testing.assert_close(logits[row], alone[0, -6:])


def test_the_prompts_latents_are_the_encoders_and_the_rest_the_priors(tmp_path):
    _, wrapped, _ = opened(tmp_path)
    torch.nn.init.constant_(wrapped.mapper.logit_projection.bias, 50)
    codes = []
    with wrapped.table.register_forward_pre_hook(lambda _, inputs: codes.append(inputs[0])):
        text = wrapped.generate(torch.full((64, 3), 97), max_new_tokens=9, do_sample=True, top_k=0)
    assert (codes[0] == 63).all()
    assert torch.cat(codes[1:]).float().mean() == pytest.approx(31.5, abs=3)
    assert text.max() <= 256  # the other 63 rows only pad the vocabulary


def test_a_cache_continues_by_hand(tmp_path):
    model, wrapped, _ = opened(tmp_path)
    tokens, codes = torch.randint(256, (2, 9)), torch.randint(64, (2, 9))
    cache = wrapped(tokens[:, :5], codes=codes[:, :5], use_cache=True).past_key_values
    logits = wrapped(tokens[:, 5:], codes=codes[:, 5:], past_key_values=cache).logits
    torch.testing.assert_close(logits, model(tokens, codes=codes).logits[:, 5:])
    with pytest.raises(UserError, match="max_seq_len"):
        wrapped(tokens.repeat(1, 3), past_key_values=cache)


def test_assisted_decoding_static_caches_and_codes_are_refused(tmp_path):
    _, wrapped, _ = opened(tmp_path)
    tokens = torch.tensor([[1, 2, 3, 1, 2]])
    with pytest.raises(UserError, match="assisted"):
        wrapped.generate(tokens, max_new_tokens=4, prompt_lookup_num_tokens=2)
    with pytest.raises(UserError, match="StaticCache"):
        wrapped.generate(tokens, max_new_tokens=4, cache_implementation="static")
    with pytest.raises(UserError, match=r"freetf\.generate"):
        wrapped.generate(tokens, max_new_tokens=4, codes=tokens)
    with pytest.raises(UserError, match="to generate itself"):
        wrapped.generate(tokens, transformers.GenerationConfig(code=0))


def test_a_newer_format_is_refused(tmp_path):
    opened(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="upgrade"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def with_modes(folder, shares=(0.1, 0.2, 0.3, 0.4)):
    """As `opened`, with codes that differ clearly."""
    model, wrapped, tokenizer = opened(folder, **MODES)
    for modes in (model.modes, wrapped.modes):
        modes.scale.fill_(50)
        modes.shares.copy_(torch.tensor(shares))
    return model, wrapped, tokenizer


@pytest.mark.parametrize("design", [{}, MODES, {"embedding_rank": 8, "tie_embeddings": True}], ids=str)
def test_inputs_embeds_and_hidden_states(tmp_path, design):
    _, wrapped, _ = opened(tmp_path, **design)
    tokens = torch.randint(256, (2, 9))
    embeds = wrapped.get_input_embeddings()(tokens)
    out = seeded(wrapped, tokens, labels=tokens, output_hidden_states=True)
    torch.testing.assert_close(seeded(wrapped, inputs_embeds=embeds, labels=tokens).loss, out.loss)
    assert [state.shape for state in out.hidden_states] == [(2, 9, 32)] * 3
    torch.testing.assert_close(out.hidden_states[0], embeds)
    torch.testing.assert_close(out.hidden_states[-1] @ wrapped.get_output_embeddings().weight.T, out.logits)
    lengths = {"max_new_tokens": 5, "min_new_tokens": 5}
    text = seeded(wrapped.generate, tokens, **lengths)
    assert torch.equal(seeded(wrapped.generate, inputs_embeds=embeds, **lengths), text[:, 9:])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("design", [{}, MODES], ids=str)
def test_gradient_checkpointing_runs_blocks_again_and_changes_no_gradient(tmp_path, design, reentrant):
    wrapped, tokens = opened(tmp_path, **design)[1].train(), torch.randint(256, (2, 9))

    def gradients():
        wrapped.zero_grad()
        loss, calls = seeded(wrapped, tokens, labels=tokens, use_cache=True).loss, []
        with wrapped.blocks[1].attention.register_forward_pre_hook(lambda *_: calls.append(1)):
            loss.backward()
        return len(calls), [parameter.grad for parameter in wrapped.parameters()]

    plain = gradients()
    wrapped.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls, checkpointed = gradients()
    assert (plain[0], calls) == (0, 1)
    torch.testing.assert_close(checkpointed, plain[1])


@pytest.mark.parametrize("tied", [False, True])
def test_a_resized_vocabulary_opens_in_freetf(tmp_path, tied):
    _, wrapped, tokenizer = opened(tmp_path / "a", tie_embeddings=tied, latent_bits=0)
    tokenizer.add_tokens(["<end>"])
    wrapped.resize_token_embeddings(len(tokenizer))
    wrapped.generation_config.eos_token_id = [256, 257]
    wrapped.save_pretrained(tmp_path / "b")
    tokenizer.save_pretrained(tmp_path / "b")
    model, tokens = freetf.load(tmp_path / "b")[0], torch.tensor([[1, 257]])
    assert (model.config.vocab_size, model.config.end_ids) == (258, [256, 257])
    torch.testing.assert_close(model(tokens).logits, wrapped(tokens).logits)


def test_with_modes_the_loss_of_a_packed_row_is_each_examples_mixture(tmp_path):
    model, wrapped, _ = with_modes(tmp_path)
    examples = torch.randint(256, (3, 1, 20))  # together they exceed max_seq_len

    def log_p(ids, code):
        logits = model(ids, codes=torch.full_like(ids, code)).logits
        return logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None]).sum()

    each = torch.tensor([[log_p(ids, code).item() for code in range(4)] for ids in examples])
    row, positions = examples.view(1, 60), torch.arange(60).unsqueeze(0) % 20
    loss = wrapped(row, labels=row, position_ids=positions).loss
    torch.testing.assert_close(loss, -(each + model.modes.shares.log()).logsumexp(1).sum() / 57)
    given = wrapped(examples[:, 0], labels=examples[:, 0], code=[3, 0, 1]).loss
    torch.testing.assert_close(given, -each[range(3), [3, 0, 1]].sum() / 57)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=str)
def test_generate_takes_a_code_for_each_prompt_and_a_strength(tmp_path, options):
    model, wrapped, tokenizer = with_modes(tmp_path)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    options = options | {"max_new_tokens": 5, "min_new_tokens": 5}
    found = wrapped.generate(**batch, code=[2, 0, 3], strength=1.5, **options)[:, -5:].unflatten(0, (3, -1))
    vectors = model.modes.vectors(1.5) / 50
    for prompt, code, texts in zip(PROMPTS, [2, 0, 3], found, strict=True):
        wrapped.modes.weight.data[:] = vectors[code]  # so whichever code is drawn, it is this one
        alone = wrapped.generate(**tokenizer(prompt, return_tensors="pt"), **options)
        assert torch.equal(texts, alone[:, -5:])


def test_a_pipeline_writes_a_codes_text_as_freetf_does(tmp_path):
    model, wrapped, tokenizer = with_modes(tmp_path)
    options = {"code": 3, "strength": 2.0, "max_new_tokens": 6}
    (ours,) = freetf.generate(model, byte_tokenizer(), "hello", temperature=0, **options)
    pipeline = transformers.pipeline("text-generation", wrapped, tokenizer=tokenizer, **options)
    (theirs,) = pipeline("hello", do_sample=False, return_tensors=True)
    assert theirs["generated_token_ids"] == [*b"hello", *ours.tokens]


def test_a_gradient_in_eval_mode_leaves_the_modes_alone(tmp_path):
    wrapped, tokens = with_modes(tmp_path)[1], torch.randint(256, (2, 9))
    wrapped(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(wrapped.parameters(), 0).step()
    assert wrapped.modes.updates == 0


@pytest.mark.parametrize("use_cache", [False, True])
def test_each_sample_draws_one_code_from_the_prior_and_its_beams_share_it(tmp_path, use_cache):
    _, wrapped, tokenizer = with_modes(tmp_path)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")

    def drawn(**options):
        passes = []
        with wrapped.modes.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0][:, -1])):
            wrapped.generate(**batch, max_new_tokens=3, use_cache=use_cache, **options)
        assert all(torch.equal(codes, passes[0]) for codes in passes)
        return passes[0]

    shares = drawn(do_sample=True, num_return_sequences=100).bincount() / 300
    assert shares.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.08)
    assert (drawn(num_beams=4).view(3, 4).diff() == 0).all()


def test_the_modes_stay_in_32_bits_in_a_16_bit_model(tmp_path):
    model = with_modes(tmp_path / "a")[0]
    freetf.save(model, byte_tokenizer(), tmp_path / "b")
    wrapped = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b", dtype=torch.bfloat16)
    torch.testing.assert_close(wrapped.modes.state_dict(), model.modes.state_dict(), atol=0, rtol=0)
    tokens = torch.randint(256, (2, 9))
    assert wrapped(tokens, labels=tokens).loss.isfinite()


def test_inputs_that_would_be_misread_are_refused(tmp_path):
    encoder, modes = opened(tmp_path / "a")[1], opened(tmp_path / "b", **MODES)[1]
    tokens, packed = torch.randint(256, (1, 4)), torch.tensor([[0, 1, 0, 1]])
    for wrapped, options, reason in [
        (encoder, {"code": 0}, "no code to choose"),
        (encoder, {"strength": 2.0}, "no code to strengthen"),
        (modes, {"code": 4}, "from 0 to 3"),
        (modes, {"code": [0, 1]}, "do not fit 1 rows"),
        (modes, {"code": 0, "codes": packed}, "only one"),
        (modes, {"position_ids": torch.tensor([[0, 1, 5, 6]])}, "count up by 1"),
        (modes, {"position_ids": packed, "use_cache": True}, "packed row"),
        (modes, {"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "cu_seq_lens_q"),
        (modes, {"attention_mask": torch.tensor([[1, 1, 2, 2]])}, "pack rows by position_ids"),
        (modes, {"output_attentions": True}, "output_attentions"),
        (modes, {"inputs_embeds": torch.zeros(1, 4, 32)}, "either"),
    ]:
        with pytest.raises(UserError, match=reason):
            wrapped(tokens, **options)


@pytest.mark.parametrize("design", [{}, MODES], ids=str)
def test_no_loss_trains_through_logits_that_have_seen_the_answer(tmp_path, design):
    wrapped, tokens = opened(tmp_path, **design)[1], torch.randint(256, (2, 9))
    with pytest.raises(UserError, match="has seen the answer"):
        wrapped(tokens, labels=tokens).logits.log_softmax(2)[..., 0].sum().backward()
