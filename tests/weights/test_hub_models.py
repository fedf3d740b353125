"""Models and tokenizers by name: on a hub that is out of reach, and as transformers reads them."""

import json
import os
import subprocess
import sys

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

import freetf
import freetf.hf
from freetf.data.chat import ChatTemplate
from freetf.data.tokenizer import load_tokenizer
from tests.data.mock_hub import NAME, MockHub
from tests.weights.test_pretrained import write

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[a] ' + m.content + ' [b]' }}"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


class ModelHub(MockHub):
    def answer(self, path, query, body):
        as_dataset = (
            path.replace("/models/", "/datasets/") if path.startswith("/api/") else f"/datasets{path}"
        )
        return super().answer(as_dataset, query, body)


@pytest.fixture
def hub(tmp_path):
    write(tmp_path / "model", shard="40KB")
    server = ModelHub()
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    files["README.md"] = b"---\nlicense: mit\n---\n"
    server.commit(files | {"trainer_state.json": b"{}", "model.fp16.safetensors": b"unused"})
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def python(hub, tmp_path):
    """Runs code in a process that knows only the mock hub. The hub's client reads its settings once."""

    def run(code, offline=False):
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": str(int(offline)),
        }
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)

    return run


def test_a_model_that_transformers_has_cached_opens_offline_without_bars(python):
    cached = python(
        "import huggingface_hub as hub, transformers as t\n"
        f"hub.snapshot_download('{NAME}', allow_patterns='config.json')\n"  # caches the list of files
        f"t.AutoModelForCausalLM.from_pretrained('{NAME}'); t.AutoTokenizer.from_pretrained('{NAME}')"
    )
    assert cached.returncode == 0, cached.stderr
    opened = python(f"import freetf; freetf.from_pretrained('{NAME}', latent_bits=0)", offline=True)
    assert (opened.returncode, opened.stderr) == (0, "")


def test_only_what_is_needed_is_downloaded_and_an_outage_is_no_wrong_name(hub, python):
    resolve = f"from freetf.weights.locating import resolve; print(*resolve('{NAME}').iterdir())"
    assert "unset HF_HUB_OFFLINE" in python(resolve, offline=True).stderr
    hub.fails = lambda path: 503
    assert f"cannot download {NAME} from the hub (HTTP 503)" in python(resolve).stderr
    hub.fails = lambda path: None
    assert "mock/other does not exist" in python(resolve.replace(NAME, "mock/other")).stderr
    files = python(resolve).stdout
    assert "model-00002" in files and "fp16" not in files and "trainer_state" not in files
    hub.fails = lambda path: 503
    again = python(resolve)
    assert again.stdout == files and "Fetching" not in again.stderr


def test_an_import_reads_the_licence_but_does_not_wait_for_it(hub, python):
    describe = (
        "from freetf.weights import base_model, locating\n"
        f"found = base_model.describe_base_model(locating.resolve('{NAME}', False), '{NAME}')\n"
        "print(found['name'], found.get('license'))"
    )
    asked = []
    hub.fails = lambda path: asked.append(path) or 503 if "README" in path else None
    assert python(describe).stdout == f"{NAME} None\n" and len(asked) == 1
    hub.fails = lambda path: None
    assert python(describe).stdout == python(describe, offline=True).stdout == f"{NAME} mit\n"


def llama_2(folder, normalized=False, **settings):
    """Saves a tokenizer of Llama 2's kind."""
    names = ["<unk>", "<s>", "</s>", "▁", *"abc[]", "▁a", "▁b", "▁["]
    vocab = {name: i for i, name in enumerate(names)}
    merges = [("▁", "a"), ("▁", "b"), ("▁", "[")]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens([AddedToken(name, normalized=normalized) for name in names[:3]])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    stored = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(stored | {"chat_template": TEMPLATE} | settings))
    return tokenizer


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {}),
        ("Llama", {"legacy": False, "normalized": True}),
        ("Llama", {"legacy": True}),
        ("Llama", {"add_prefix_space": False}),
        ("Mistral", {"legacy": False}),
    ],
    ids=str,
)
def test_llama_2s_tokenizer_gives_the_ids_of_autotokenizer(tmp_path, family, settings):
    write(tmp_path, family, bos_token_id=1, eos_token_id=2)
    llama_2(tmp_path, **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model, tokenizer = freetf.from_pretrained(tmp_path, latent_bits=0)
    freetf.save(model, tokenizer, tmp_path / "ours")
    wrapped = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    for text in ("a b", " a", "<s>a b</s>c</s> a"):
        expected = theirs(text).input_ids
        assert wrapped(text).input_ids == expected
        for ours in (tokenizer, load_tokenizer(str(tmp_path)), load_tokenizer(f"{tmp_path}/tokenizer.json")):
            assert ours.encode(text).ids == expected
    turns = [{"role": role, "content": "a b"} for role in ("user", "assistant", "user")]
    expected = theirs.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert ChatTemplate.of(model.config, tokenizer).prompt(turns) == expected


def test_a_run_goes_on_with_the_tokenizer_that_it_began_with(tmp_path):
    (folder := tmp_path / "llama").mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    as_stored = llama_2(folder).encode("</s>a").ids
    (tmp_path / "d.jsonl").write_text("".join(f'{{"text": "{"a" * i} b c"}}\n' for i in range(40)))
    keys = "model=free_tiny data=files data.seq_len=8 logger=none train.steps=2 train.batch_size=1"
    settings = [*keys.split(), f"data.tokenizer={folder}", f"data.path={tmp_path}/d.jsonl"]
    settings += ["train.particles=0", "train.sample_tokens=0", "trainer.accelerator=cpu"]
    (folder / "tokenizer_config.json").rename(tmp_path / "aside")  # so that the file is taken as it stands
    freetf.train([*settings, "train.stop_at=1"], tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["fingerprint"]["rules"]  # as the releases wrote it that took the file as it stands
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    (tmp_path / "aside").rename(folder / "tokenizer_config.json")
    assert load_tokenizer(str(folder)).encode("</s>a").ids != as_stored
    assert freetf.train(settings, tmp_path / "run").step == 2
    assert freetf.load(tmp_path / "run")[1].encode("</s>a").ids == as_stored
