"""What a command's keys come to: rates, data, mappings, interpolations and classes."""

import shutil
from pathlib import Path

import pytest
import yaml

import freetf
from freetf.cli import evaluation
from freetf.config.compose import CONF
from freetf.config.keys import Role
from freetf.config.schema import has_role
from freetf.errors import UserError
from freetf.runs.folder import RunFolder
from freetf.runs.settings import as_settings, read_command
from tests.jobs import train
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow

OLD = Path(__file__).parents[1] / "fixtures/unfinished_run_v1"
PRESETS = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("[me]*/*.yaml"))]
TINY = """
model=free_tiny model.n_layers=2 data=files data.tokenizer=bytes data.seq_len=32 data.val_fraction=0.2
train.steps=2 train.batch_size=2 train.particles=0 train.sample_tokens=0 logger=none trainer.accelerator=cpu
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rates(command):
    optimizer = as_settings(command, own_data=True).optimizer
    return optimizer.lr, optimizer.latent_lr


@pytest.mark.parametrize("preset", PRESETS)
def test_no_preset_gives_adamw_the_rate_of_muon(preset):
    usual = as_settings(preset, own_data=True).optimizer
    if usual.name == "muon":
        assert rates(f"{preset} optimizer=adamw")[0] <= usual.lr / 2
    else:  # Muon's updates are scaled to AdamW's size, so it bears any rate that AdamW does
        assert rates(f"{preset} optimizer=muon")[0] == usual.lr


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("", (0.015, None)),
        ("optimizer=adamw", (1e-3, None)),
        ("optimizer.name=adamw", (1e-3, None)),
        ("optimizer=adamw optimizer.name=muon", (0.015, None)),
        ("optimizer.lr=5e-3 optimizer=adamw", (5e-3, None)),
        ("init_from=a", (1e-4, None)),
        ("init_from=a train.lora_rank=4", (1e-3, 1e-4)),
        ("init_from=a train.lora_rank=4 optimizer.lr=1e-4", (1e-4, None)),
        ("experiment=finetune", (2e-5, 2e-4)),
        ("experiment=finetune train.lora_rank=4", (1e-3, 2e-4)),
        ("experiment=chat_lora", (1e-3, 2e-4)),
        ("experiment=chat_lora train.lora_rank=null train.lora_alpha=null", (2e-5, 2e-4)),
    ],
)
def test_the_rate_suits_the_optimizer_and_lora_unless_the_user_gives_one(command, expected):
    assert rates(command) == expected


def test_a_rate_from_a_file_or_a_dictionary_wins_too():
    Path("mine.yaml").write_text("optimizer.lr: 5e-3\n")
    assert rates("--config mine.yaml optimizer=adamw")[0] == 5e-3
    assert rates({"optimizer": {"name": "adamw", "lr": 5e-3}})[0] == 5e-3
    assert rates({"optimizer": "adamw"})[0] == 1e-3


def test_a_stored_rate_is_not_handed_to_another_optimizer():
    with pytest.raises(UserError, match=r"is for muon, not adamw: give optimizer\.lr"):
        rates(f"--config {OLD}/config.yaml optimizer=adamw")
    assert rates(f"--config {OLD}/config.yaml optimizer=adamw optimizer.lr=1e-3")[0] == 1e-3


@pytest.mark.parametrize(("stored", "given"), [(None, "4"), (4, "null")])
def test_a_stored_rate_is_not_handed_from_full_tuning_to_lora_or_back(stored, given):
    config = RunFolder(OLD).settings() | {"init_from": "a"}
    config["train"]["lora_rank"] = stored
    Path("config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(UserError, match=r"with LoRA.*: give optimizer\.lr"):
        rates(f"--config config.yaml train.lora_rank={given}")
    assert rates(f"--config config.yaml train.lora_rank={given} optimizer.lr=1e-3")[0] == 1e-3
    same_way = "null" if stored is None else 8
    assert rates(f"--config config.yaml train.lora_rank={same_way}")[0] == config["optimizer"]["lr"]


def test_the_modules_default_rate_is_that_of_the_command():
    optimizer = freetf.FreeTransformerModule(tiny_model(), lora_rank=2).optimizer
    assert (optimizer.lr, optimizer.latent_lr) == rates("init_from=a train.lora_rank=2")


@pytest.mark.parametrize("start", ["init_from=a", "experiment=finetune", "experiment=chat_lora"])
def test_tuning_needs_its_data_named(start):
    for command in (start, f"{start} data.seq_len=32", dict([start.split("=")])):
        with pytest.raises(UserError, match="no data to tune"):
            freetf.train(command, "run")
    for data in ("data=stdlib", "data.source=stdlib"):
        assert as_settings(f"{start} {data}").data.source == "stdlib"
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "keys",
    [
        "model.chat_variables.think=false model.chat_variables.name=Ada",
        "+model.chat_variables.think=false ++model.chat_variables.name=Ada",
        "model.chat_variables={think:false,name:Ada}",
        "+model.chat_variables={think:false} +model.chat_variables.name=Ada",
        {"model.chat_variables.think": False, "model": {"chat_variables": {"name": "Ada"}}},
    ],
)
def test_a_mapping_of_the_model_is_set_whole_or_key_by_key(keys):
    assert as_settings(keys).model["chat_variables"] == {"think": False, "name": "Ada"}


def test_a_key_is_added_to_a_mapping_that_a_stored_run_left_empty():
    keys = "model.rope_scaling.rope_type=linear model.rope_scaling.factor=2"
    assert as_settings(f"fork={OLD} {keys}").model["rope_scaling"] == {"rope_type": "linear", "factor": 2}


@pytest.mark.parametrize(
    ("command", "most"),
    [
        ("", 1024),
        ("experiment=chat_lora data=stdlib", 2048),
        ("data.seq_len=32", None),
        ({"data": {"seq_len": 32}}, None),
        ("--config mine.yaml", None),
        ("--config mine.yaml data.max_seq_len=64", 64),
        ([f"resume={OLD}"], None),
    ],
)
def test_a_window_grows_unless_the_user_or_a_stored_run_gives_it(command, most):
    Path("mine.yaml").write_text("data.seq_len: 32\n")
    assert as_settings(command).data.max_seq_len == most


def test_a_way_to_validate_replaces_that_of_a_preset():
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/mine.yaml").write_text("source: hf\nhub_name: a/b\nval_split: validation\n")
    Path("mine.yaml").write_text("data.val_fraction: 0.1\n")
    for given in ("data.val_fraction=0.1", "--config mine.yaml"):
        data = as_settings(f"--config-dir conf data=mine {given}").data
        assert (data.val_fraction, data.val_split) == (0.1, None)


@pytest.mark.parametrize("template", ["${price}: ", r"\${price}: "])
def test_a_dollar_brace_stays_text_through_a_run_its_resume_and_its_config(template):
    Path("q.jsonl").write_text("".join(f'{{"price": "{i}", "a": "fair {i}"}}\n' for i in range(30)))
    texts = [f"data.prompt_template='{template}'", r"logger.notes='\${oc.env:HOME} ${seed}'"]
    train(
        *TINY.split(), *texts, "data.path=q.jsonl", "data.completion_field=a", "train.stop_at=1", "run_dir=a"
    )
    train("resume=a")
    train("--config", "a/config.yaml", "run_dir=b")
    evaluation.run(["b", "trainer.accelerator=cpu"])
    for stored in (RunFolder(Path(name)).settings() for name in "ab"):
        assert stored["data"]["prompt_template"] == "${price}: "
        assert stored["logger"]["notes"] == "${oc.env:HOME} 0"


def test_a_stored_config_cannot_read_the_environment():
    config = shutil.copytree(OLD, Path("run")) / "config.yaml"
    planted = {"project": "${oc.env:HOME}", "notes": r"\${oc.env:HOME}"}
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"logger": planted}))
    for command in ("resume=run", "fork=run", f"--config {config}"):
        assert as_settings(command).logger.project == planted["project"]
    assert as_settings("resume=run").logger.notes == planted["notes"]


MAKE_FOLDER = {"_target_": "os.mkdir", "_args_": ["called"]}
TIMER = {"_target_": "lightning.pytorch.callbacks.Timer"}


@pytest.mark.parametrize(
    "keys",
    [
        {"callbacks": {"a": MAKE_FOLDER}},
        {"loggers": {"a": MAKE_FOLDER}},
        {"callbacks": {"a": TIMER | {"duration": MAKE_FOLDER}}},
        {"callbacks": {"a": TIMER | {"_args_": [{"b": [MAKE_FOLDER]}]}}},
        {"callbacks": {"a": TIMER | {"duration": {"_target_": "io.FileIO", "_args_": ["called", "w"]}}}},
        {"module": {"optimizer": MAKE_FOLDER}},
        {"module": {"optimizer": MAKE_FOLDER | {"_partial_": True}}},
    ],
)
def test_a_target_is_checked_before_it_is_called(keys):
    Path("mine.yaml").write_text(yaml.safe_dump(keys))
    with pytest.raises(UserError, match=r"is no (Callback|Logger)|names (os.mkdir|io.FileIO)"):
        freetf.train("--config mine.yaml model=free_tiny data=synthetic logger=none", "run")
    assert not Path("called").exists()


def test_an_interpolation_cannot_hide_a_target():
    text = "${oc.create:{_target_: os.mkdir, _args_: [called]}}"
    for hidden in (text, "\\" + text):
        Path("mine.yaml").write_text(yaml.safe_dump({"module": {"a": hidden}}))
        with pytest.raises(UserError, match=r"module\.a (names os.mkdir|cannot take)"):
            freetf.train("--config mine.yaml model=free_tiny data=synthetic logger=none", "run")
        assert not Path("called").exists()


@pytest.mark.parametrize(("key", "digits"), [("model.free_bits", 400), ("model.d_model", 5000)])
def test_a_huge_number_is_refused(key, digits):
    with pytest.raises(UserError, match="far too large"):
        as_settings(f"{key}={'9' * digits}")


@pytest.mark.parametrize(
    ("key", "roles"),
    [
        ("model.d_model", {Role.RESULT, Role.STATE, Role.SHAPE}),
        ("model.free_bits", {Role.RESULT, Role.LATENT}),
        ("model.sampling.top_k", {Role.UNLISTED}),
        ("optimizer.table_lr", {Role.RESULT, Role.LATENT}),
        ("train.lora_rank", {Role.RESULT, Role.STATE}),
        ("module.weight", {Role.RESULT}),
        ("logger.notes", {Role.BOOKKEEPING, Role.UNLISTED}),
        ("data.tokenizer", {Role.STATE}),
        ("trainer.devices", set()),
    ],
)
def test_a_key_has_its_own_roles_and_those_of_its_section(key, roles):
    assert {role for role in Role if has_role(key, role)} == roles


def test_the_default_folder_follows_what_is_trained_and_nothing_else():
    def folder(*keys):
        return read_command(keys)[1]

    others = ["seed=1", "train.steps=9", "train.z_loss=0.1", "model.kl_floor=0.5", "data.vocab_size=300"]
    assert len({folder(), *map(folder, others)}) == 1 + len(others)
    assert folder("train.val_every=7", "trainer=ddp", "logger=none", "data.cache_dir=a", "seed=0") == folder()


def test_all_values_out_of_bounds_are_reported_at_once():
    with pytest.raises(UserError) as refusal:
        as_settings("train.z_loss=nan trainer.devices=all optimizer.beta1=1 tasks.every=0 seed=-1")
    keys = [problem.split()[0] for problem in str(refusal.value).split("; ")]
    assert keys == ["train.z_loss", "optimizer.beta1", "trainer.devices", "tasks.every", "seed"]
