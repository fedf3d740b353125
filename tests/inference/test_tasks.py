import gc
import itertools
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import weakref
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import freetf
from freetf.config.schema import DeviceConfig, EvalConfig
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.inference.continuations import ContinuationScorer
from freetf.inference.generation import Generator
from freetf.inference.tasks import PRESETS, TaskSuite, pass_rates, run_tasks
from tests.tiny import modes_model, tiny_model

pytestmark = pytest.mark.slow

lm_eval = pytest.importorskip("lm_eval")

ROWS = [{"question": f"{n} + 1 =", "choices": [str(n + 1), "no", "ten"], "gold": n % 3} for n in range(7)]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
        "tag": "sums",
    },
    "complete": {
        "output_type": "loglikelihood",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "read": {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "bits_per_byte"}]},
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}
JUDGES = """
def rate(doc, results):
    return {"exact_match": float(results[0].isascii())}
def crash(doc, results):
    raise KeyError("gold")
"""
RANK = """
import json, sys, torch.distributed as dist, freetf
from freetf.inference.tasks import run_tasks
from lm_eval.api.task import ConfigurableTask
folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
model, tokenizer = freetf.load(f"{folder}/model")
rows, used = [], set()
def spy(name, original):
    return lambda *args, **kwargs: used.add(name) or original(*args, **kwargs)
for name in ("download", "process_results"):
    setattr(ConfigurableTask, name, spy(name, getattr(ConfigurableTask, name)))
model.encoder.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
figures = run_tasks(model, tokenizer, sys.argv[3:], include_path=folder, draws=2)
passes, failures = sum(rows), []
figures |= {"tries": run_tasks(model, tokenizer, ["rate"], include_path=folder, repeats=3)["rate"]}
for name in ("lost", "typo", "crash", "cold"):
    try:
        run_tasks(model, tokenizer, [name], include_path=folder)
    except freetf.errors.UserError as error:
        failures.append(str(error))
print(json.dumps([figures, passes, failures, sorted(used)]))
dist.destroy_process_group()
"""


def write_task(folder, name, **settings):
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"doc_to_text": "{{question}}", "doc_to_target": " {{choices[0]}}"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    for name, settings in TASKS.items():
        write_task(folder, name, **settings)
    write_task(folder, "code", **TASKS["write"], unsafe_code=True, tag="programs")
    write_task(folder, "lost", dataset_kwargs={"data_files": str(folder / "nothing.jsonl")})
    write_task(folder, "typo", **TASKS["complete"], doc_to_text="{{qestion}}")
    hot = {"until": [], "max_gen_toks": 1, "do_sample": True, "temperature": 1.0}
    write_task(folder, "rate", **TASKS["write"] | {"generation_kwargs": hot})
    write_task(folder, "crash", **TASKS["write"])
    write_task(folder, "cold", **TASKS["write"] | {"generation_kwargs": hot | {"top_p": 2}})
    (folder / "judges.py").write_text(JUDGES)
    for name in ("rate", "crash"):
        task = folder / f"{name}.yaml"
        task.write_text(f'{task.read_text()[:-1]}, "process_results": !function judges.{name} }}')
    groups = {
        "both": ["sums", "complete"],
        "nested": [{"group": "inner", "task": ["programs"]}],
        "borrowed": [{"task": "mbpp", "num_fewshot": 1}],
        "holey": ["absent"],
    }
    for name, members in groups.items():
        group = {"group": name, "task": members, "aggregate_metric_list": [{"metric": "acc"}]}
        (folder / f"{name}.yaml").write_text(json.dumps(group))
    torch.manual_seed(0)
    config = freetf.FreeTransformerConfig(
        vocab_size=257, d_model=32, n_layers=2, n_heads=2, d_ff=32, max_seq_len=64, latent_bits=4, eos_id=256
    )
    config.bos_id = 256
    freetf.save(freetf.FreeTransformer(config), byte_tokenizer(), folder / "model")
    return folder


@pytest.fixture
def run(folder):
    def run(*names, **options):
        return run_tasks(*freetf.load(folder / "model"), list(names), **{"include_path": folder} | options)

    return run


@pytest.fixture(autouse=True)
def indexed(monkeypatch):
    """The folders that get indexed. Of the harness's own files only the preset's are, to save time."""
    from lm_eval.tasks._index import TaskIndex

    roots, walk = [], TaskIndex._iter_yaml_files

    def some(root):
        roots.append(root)
        own = root == Path(lm_eval.__file__).parent / "tasks"
        for part in ("humaneval", "mbpp", "gsm8k", "mmlu/default", "commonsense_qa") if own else ("",):
            yield from walk(root / part)

    monkeypatch.setattr(TaskIndex, "_iter_yaml_files", staticmethod(some))
    return roots


def test_local_tasks_of_every_kind_run_without_the_built_in_ones(run, folder, indexed, capsys):
    state, environment = random.getstate(), dict(os.environ)
    figures = run("both", "read", "write", draws=2)
    assert indexed == [folder] and capsys.readouterr().out == ""
    assert random.getstate() == state and os.environ.get("DISABLE_MULTIPROC") == environment.get(
        "DISABLE_MULTIPROC"
    )
    assert json.loads(json.dumps(figures, allow_nan=False)) == figures
    assert figures.keys() == {"both", *TASKS}
    assert figures["write"].keys() == {"exact_match", "exact_match_stderr", "samples"}
    assert figures["read"]["bits_per_byte"] > 7

    scorer = ContinuationScorer(freetf.load(folder / "model")[0], draws=2)
    pairs = [[([256, *r["question"].encode()], f" {c}".encode()) for c in r["choices"]] for r in ROWS]
    scores = [scorer.scores(choices) for choices in pairs]
    accuracy = sum(s.index(max(s)) == row["gold"] for s, row in zip(scores, ROWS, strict=True)) / 7
    error = math.sqrt(accuracy * (1 - accuracy) / 6)
    assert figures["choose"] == pytest.approx({"acc": accuracy, "acc_stderr": error, "samples": 7})
    assert math.log(figures["complete"]["perplexity"]) == pytest.approx(-sum(s[0][0] for s in scores) / 7)
    assert figures["both"]["acc"] == pytest.approx((accuracy + figures["complete"]["acc"]) / 2)


def test_limit_examples_and_seed_take_effect(run):
    options = [{}, {"num_fewshot": 2}, {"seed": 1}, {"draws": 2}, {"limit": 0.5}]
    results = [run("complete", **{"limit": 3} | each)["complete"] for each in options]
    assert [result["samples"] for result in results] == [3, 3, 3, 3, 4]
    assert len({result["perplexity"] for result in results}) == 5
    assert run("complete", limit=3, num_fewshot=2)["complete"] == results[1]


@pytest.mark.parametrize(
    ("name", "culprit"),
    [*((n, n) for n in ("code", "programs", "nested", "borrowed")), ("paper", "humaneval_plus, mbpp")],
)
def test_code_is_refused_before_anything_loads(run, monkeypatch, name, culprit):
    monkeypatch.delattr("lm_eval.tasks.TaskManager.load")
    with pytest.raises(UserError, match=f"^{culprit} would run code.*allow_code=true"):
        run("choose", name)


def test_max_length_gives_the_figures_of_a_model_with_so_short_a_context(folder):
    def observe(max_seq_len, **options):
        model, tokenizer = freetf.load(folder / "model")
        model.config.max_seq_len, read = max_seq_len, []
        model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].tolist()))
        return run_tasks(model, tokenizer, [*TASKS], include_path=folder, limit=2, **options), read

    short = observe(1)
    assert observe(64, max_length=1) == short == observe(1, max_length=64)
    assert observe(64, max_length=3) == observe(3) != short


def test_eval_holds_one_model_at_a_time_with_weights_in_its_precision(folder, monkeypatch):
    from freetf.runs import evaluate

    models, load = [], evaluate.load_for_scoring

    def spy(*arguments):
        assert not any(model() for model in models)
        model, tokenizer = load(*arguments)
        assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
        models.append(weakref.ref(model))
        return model, tokenizer

    monkeypatch.setattr(evaluate, "load_for_scoring", spy)
    job, device = evaluate.Evaluation(str(folder / "model")), DeviceConfig("cpu", precision="bf16")
    job.model_folders *= 2
    settings = EvalConfig(tasks=["complete", "write"], task_dir=str(folder), trainer=device)
    gc.disable()  # a cycle would keep the weights until the collector happens to run
    try:
        first, second = job.results(settings, score_text=False)
    finally:
        gc.enable()
    exact = run_tasks(*freetf.load(folder / "model"), ["complete"], include_path=folder)["complete"]
    assert first == second and first["tasks"]["complete"] == pytest.approx(exact, rel=0.02)


def test_code_runs_when_allowed(run):
    assert run("code", allow_code=True, limit=1)["code"]["samples"] == 1
    assert "HF_ALLOW_CODE_EVAL" not in os.environ


def test_the_papers_tasks_exist_in_the_harness():
    from lm_eval.tasks import TaskManager

    assert set(PRESETS["paper"]) <= set(TaskManager().all_tasks)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["chose"], {}, "no task chose .close: choose"),
        (["holey"], {}, "no task absent"),
        (["lost"], {}, "cannot load lost .FileNotFoundError"),
        (["typo"], {}, "qestion"),
        (["gsm8k"], {"include_path": None}, "cannot load gsm8k.*can be reached"),
        ([], {}, "no tasks"),
        (["choose"], {"include_path": "no/such/folder"}, "task_dir"),
        (["choose"], {"limit": 0}, "limit"),
        (["choose"], {"limit": 2.5}, "limit"),
        (["choose"], {"num_fewshot": -1}, "num_fewshot"),
        (["choose"], {"num_fewshot": 50}, "cannot run choose"),
        (["choose"], {"draws": 0}, "draws"),
        (["choose"], {"max_length": 0}, "max_length"),
        (["choose"], {"repeats": 2}, "tasks that generate"),
        (["write"], {"temperature": -1}, "temperature"),
    ],
)
def test_mistakes_get_a_short_message(run, names, options, message):
    with pytest.raises(UserError, match=message) as caught:
        run(*names, **options)
    assert "\n" not in str(caught.value)


def test_a_missing_harness_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(UserError, match="`tasks` extra"):
        run("choose")


def test_two_ranks_share_the_work_and_return_the_figures_of_one(run, folder):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, folder, rank, *TASKS],
            env=os.environ | {"LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    try:
        alone = run(*TASKS, draws=2) | {"tries": run("rate", repeats=3)["rate"]}
        outputs = [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    (first, rows, failures, used), (second, other_rows, other_failures, other_used) = outputs
    assert first == second and first["tries"]["pass@1"] < first["tries"]["pass@3"]
    assert (used, other_used) == (["download", "process_results"], [])
    assert failures == other_failures
    for failure, cause in zip(failures, ("cannot load lost", "qestion", "KeyError", "top-p"), strict=True):
        assert cause in failure
    assert first == {name: pytest.approx(figures, rel=1e-4) for name, figures in alone.items()}
    assert (rows, other_rows) == (3 * 4, 3 * 3)  # seven rows of each kind of request


def test_a_task_file_that_is_nested_too_deep_is_named(tmp_path):
    (tmp_path / "deep.yaml").write_text("[" * 100_000)
    with pytest.raises(UserError, match=r"deep\.yaml.*nested"):
        TaskSuite(["choose"], include_path=tmp_path)


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    rows = [[0, 1, 0, 0, 1], [0] * 5, [1, 0, 0, 0, 0]]
    rates = pass_rates(rows)
    assert [key for key in rates if "stderr" not in key] == ["pass@1", "pass@2", "pass@4", "pass@5"]
    for k in (1, 2, 4, 5):
        shares = [statistics.fmean(map(max, itertools.combinations(row, k))) for row in rows]
        assert rates[f"pass@{k}"] == pytest.approx(statistics.fmean(shares))
        assert rates[f"pass@{k}_stderr"] == pytest.approx(statistics.stdev(shares) / math.sqrt(3))


@pytest.mark.parametrize("tries", [3, 4, 7])
def test_pass_at_k_is_unbiased_for_tries_that_go_round_the_codes(tries):
    chances, means = ([0.1, 0.7, 0.4, 0.2] * 2)[:tries], defaultdict(float)
    for row in itertools.product((0, 1), repeat=tries):
        probability = math.prod(p if passed else 1 - p for p, passed in zip(chances, row, strict=True))
        for key, rate in pass_rates([row], codes=4).items():
            means[key] += probability * rate
    exact = {f"pass@{k}": 1 - math.prod(1 - p for p in chances[:k]) for k in (1, 2, 4, tries) if k <= tries}
    assert means == pytest.approx(exact)


def test_repeats_go_round_the_codes_from_a_draw(folder, monkeypatch):
    from lm_eval.api.task import ConfigurableTask

    model, tokenizer, tries = modes_model(), byte_tokenizer(), defaultdict(list)
    complete = Generator.complete

    def spy(generator, prompts, **options):
        found = complete(generator, prompts, **options)
        for prompt, sample in zip(prompts, found, strict=True):
            tries[bytes(prompt).decode()].append(sample.code)
        return found

    monkeypatch.setattr(Generator, "complete", spy)
    monkeypatch.setattr(
        ConfigurableTask,
        "process_results",
        lambda _, doc, __: {"exact_match": tries[doc["question"]][-1] == 1},
    )
    found = run_tasks(model, tokenizer, ["write"], task_dir=folder, repeats=6)["write"]
    firsts = [codes[0] for codes in tries.values()]
    assert list(tries.values()) == [[(first + n) % 4 for n in range(6)] for first in firsts]
    assert (
        found["pass@1"] == pytest.approx(found["exact_match"]) == firsts.count(1) / 7 and len(set(firsts)) > 1
    )
    assert found["pass@2"] == pytest.approx((firsts.count(0) + firsts.count(1)) / 7)
    assert found["pass@4"] == 1
    tries.clear()
    run_tasks(model, tokenizer, ["write"], task_dir=folder, batch_size=2)
    assert [codes[0] for codes in tries.values()] == firsts


@pytest.mark.parametrize("bits", [4, 0])
def test_greedy_repeats_differ_by_their_latents_alone(folder, tmp_path, monkeypatch, bits):
    from lm_eval.api.task import ConfigurableTask

    tries = defaultdict(list)

    def passes(task, doc, results):
        tries[doc["question"]].append(results[0])
        return {"exact_match": float(results[0] != tries[doc["question"]][0])}

    monkeypatch.setattr(ConfigurableTask, "process_results", passes)
    (tmp_path / "rows.jsonl").write_text((folder / "rows.jsonl").read_text())
    sampled = {"until": [], "max_gen_toks": 4, "do_sample": True, "temperature": 5.0}
    write_task(tmp_path, "write", **TASKS["write"] | {"generation_kwargs": sampled})
    model = tiny_model(vocab_size=257, latent_bits=bits, eos_id=256)
    options = {"include_path": tmp_path, "repeats": 4, "temperature": 0, "num_fewshot": 1}
    found = run_tasks(model, byte_tokenizer(), ["write"], **options)["write"]
    assert [len(texts) for texts in tries.values()] == [4] * 7 and found["exact_match"] == 0
    assert found["pass@4"] == pytest.approx(statistics.fmean(len(set(t)) > 1 for t in tries.values()))
    assert found["pass@1"] == pytest.approx(statistics.fmean(x != t[0] for t in tries.values() for x in t))
    assert 0 < found["pass@1"] < found["pass@2"] <= found["pass@4"] if bits else found["pass@4"] == 0


def test_rows_that_lose_their_start_are_counted(run, caplog):
    # A question is 7 tokens, behind a marker. The longest choice adds 4, and the generated answer 3.
    assert not any("truncated" in found for found in run(*TASKS, max_length=11).values())
    assert "lost their start" not in caplog.text
    counts = {name: found.get("truncated") for name, found in run(*TASKS, max_length=10, limit=5).items()}
    assert counts == {"choose": 5, "complete": None, "read": None, "write": 5}
    assert caplog.text.count("Rows of choose lost their start to fit 10 tokens") == 1


@pytest.mark.parametrize(("chat_prompts", "chat"), [(False, True), (True, None)])
def test_chat_puts_the_examples_and_the_question_into_the_template(folder, chat_prompts, chat):
    model, tokenizer = freetf.load(folder / "model")
    model.config.chat_prompts = chat_prompts
    model.config.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ 'a:' if add_generation_prompt }}"
    )
    read = []
    model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0].tolist()))
    run_tasks(model, tokenizer, ["write"], include_path=folder, chat=chat, num_fewshot=1, limit=1)
    text = tokenizer.decode(read[0], skip_special_tokens=False).replace("<|endoftext|>", "$")
    assert re.fullmatch(r"u:\d \+ 1 =\$a: ?\d\$u:0 \+ 1 =\$a:", text) and read[0].count(256) == 3
    read.clear()
    run_tasks(model, tokenizer, ["write"], include_path=folder, chat=False, limit=1)
    assert read[0] == [256, *b"0 + 1 ="]
