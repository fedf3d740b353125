"""From a command to a run's settings and its folder. Importing this does not load torch.

Each of these wins over those before it: the schema, the presets, the stored run of `resume` or `fork`, the
file of `--config`, and the command line.
"""

import logging
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from freetf.config.compose import (
    GROUPS,
    MODEL_MAPPINGS,
    SEARCH_PATH,
    as_last_preset,
    chooses,
    compose_train,
    escaped,
    forced,
    key_of,
    parse_values,
    preset_values,
    split_arguments,
)
from freetf.config.identity import code_keys, custom_classes_message, settings_hash
from freetf.config.keys import Tree, drop, flatten, merged
from freetf.config.schema import (
    ENCODER_OPTIONS,
    MODES_OPTIONS,
    ModuleOptions,
    RunConfig,
    TrainConfig,
    build,
    drop_alternatives,
)
from freetf.config.stored import (
    add_newer_keys,
    drop_derived,
    drop_replaced,
    is_run_config,
    read_config_file,
    relocated,
)
from freetf.data.config import DataConfig
from freetf.errors import UserError
from freetf.legacy.default_folders import earlier_runs
from freetf.model.config import ENCODER_FIELDS, NEEDS_ENCODER, FreeTransformerConfig
from freetf.runs.folder import RECORD, RunFolder, enclosing_run, resume_argument
from freetf.runs.fork import Parent, cooldown_settings, forked_checkpoint
from freetf.weights.checkpoint import list_checkpoints
from freetf.weights.locating import RUN_CONFIG

log = logging.getLogger(__name__)

_STARTING_KEYS = ("resume", "fork", "cooldown", "run_dir")  # which decide where the other keys come from


def read_command(arguments: Sequence[str]) -> tuple[RunConfig, Path]:
    """The checked settings of `freetf train`, and its run folder."""
    command = Command(arguments)
    settings = command.settings()
    if ignored := command.inherited.ignored_run_dir:
        log.info(f"The stored run_dir is not used: give resume={ignored} to go on with that run.")
    run_dir, similar = command.find_run_dir(settings)
    unfinished = [run for run in similar if not RunFolder(run).is_finished()]
    if unfinished and not settings.dry_run:
        raise UserError(
            "an earlier release, whose defaults differ, left a run unfinished that fits this command. "
            f"Go on with it by {' or '.join(map(resume_argument, unfinished))}, "
            f"or start a new run by adding run_dir={run_dir}"
        )
    for run in similar:
        log.warning(f"this is a new run: {run} fits the command too, but has other defaults or further keys.")
    return settings, run_dir


def as_settings(
    given: Sequence[str] | Mapping[str, Any] | RunConfig,
    run_dir: str | PathLike | None = None,
    own_data: bool = False,
) -> RunConfig:
    """Checked settings from a command's arguments, or from a dictionary such as {"train.steps": 9}.

    With `own_data`, the caller brings the data.
    """
    if isinstance(given, RunConfig):
        return given
    values = {}
    if isinstance(given, Mapping):
        values = {key: os.fspath(v) if isinstance(v, PathLike) else v for key, v in flatten(given).items()}
        given = [f"{key}={values.pop(key)}" for key in list(values) if key in GROUPS]
    if run_dir is not None:  # a fork that has begun has its settings there
        values["run_dir"] = escaped(os.fspath(run_dir))
    return Command(shlex.split(given) if isinstance(given, str) else given, values).settings(own_data)


@dataclass
class Inherited:
    """The keys between the presets and the command line: a stored run's, and above them a file's."""

    name: str | None = None  # for a default folder
    presets: dict[str, str] = field(default_factory=dict)  # that the file chooses, by group
    values: Tree = field(default_factory=dict)
    file_keys: list[str] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)  # the files that `values` come from
    # Only if the file is a run's config.yaml:
    from_run: bool = False
    ignored_run_dir: str | None = None
    method: str | None = None  # the `_method` that its learning rate suits


class Command:
    """The arguments of `train` or `prepare`, with further `values` by dotted key, composed but unchecked."""

    def __init__(self, arguments: Sequence[str], values: Mapping[str, Any] | None = None) -> None:
        file, overrides = split_arguments(arguments)
        values = values or {}
        self.keys = [*map(key_of, overrides), *values]  # that the command line sets
        self.inherited = inherited = _inherit(file, overrides, values, self.keys)
        # The overrides that hand Hydra what is inherited.
        self.added = [
            f"{group}={name}" for group, name in inherited.presets.items() if group not in self.keys
        ]
        if inherited.values:
            self.added.append(as_last_preset(inherited.values, " or ".join(map(str, inherited.sources))))
            # The command that removed a source must also resume the run, whose settings no longer have it.
            kept = {f"~data.sources.{name}" for name in inherited.values.get("data", {}).get("sources", ())}
            overrides = [
                forced(override)
                for override in overrides
                if override in kept or not re.fullmatch(r"~data\.sources\.[\w-]+", override)
            ]
        overrides = [*self.added, *overrides]
        self.values, self.presets = compose_train(overrides, values)
        if self.values["init_from"] is not None and not chooses(overrides, "model"):
            self.values, self.presets = compose_train([*overrides, "model=inherited"], values)
        drop_alternatives(self.values, inherited.file_keys, self.keys)
        self.own_keys = {*self.keys, *(() if inherited.from_run else inherited.file_keys)}  # the user's
        self._drop_other_posterior([word for word in overrides if word.startswith(SEARCH_PATH)])

    def _drop_other_posterior(self, search_path: list[str]) -> None:
        """Undoes what a preset or a stored run has set for another `model.latent_posterior`."""
        model = self.values["model"]
        if (posterior := model.get("latent_posterior")) is None:
            return
        if "latent_bits" in model and "model.latent_bits" not in self.own_keys:
            origin = flatten(self.inherited.values)
            if "model.latent_bits" not in origin:
                chosen = {group: name for group in GROUPS if (name := self.presets[group])}
                origin = flatten(preset_values(chosen, search_path))
            if origin.get("model.latent_posterior", "encoder") != posterior:
                del model["latent_bits"]
        if exact := posterior == "exact":
            drop(model, *ENCODER_FIELDS)
        for name in ENCODER_OPTIONS if exact else MODES_OPTIONS:
            # A baseline ignores both kinds, and must resume with the values that it has stored.
            if f"train.{name}" not in self.own_keys and model.get("latent_bits") != 0:
                self.values["train"][name] = getattr(ModuleOptions, name)

    def settings(self, own_data: bool = False) -> RunConfig:
        """The settings, with all their faults reported at once."""
        settings = build(RunConfig, self.values)
        if settings.fork is not None:
            settings.fork = str(Path(settings.fork).expanduser().absolute())
        problems = settings.problems()
        if settings.resume and not _same_folder(settings.resume, settings.run_dir or ""):
            problems.append(
                "resume goes on in the run's own folder: leave out run_dir, or give fork= for a new run"
            )
        if settings.train.max_epochs and "train.max_epochs" in self.own_keys:
            problems.append("train.max_epochs cuts a preset's own steps: give train.epochs in its place")
        if settings.model.get("latent_posterior") == "exact":
            problems += [f"{key} {why}" for key, why in _idle_keys(settings).items() if key in self.own_keys]
        if settings.init_from is None:
            try:
                FreeTransformerConfig(**settings.model_fields)
            except UserError as error:
                problems.append(str(error))
        before, now = self.inherited.method, _method(self.values)
        switched = {"optimizer", "optimizer.name", "train.lora_rank"} & set(self.keys)
        if switched and before not in (None, now) and "optimizer.lr" not in self.keys:
            file = self.inherited.sources[0]
            problems.append(f"the rate in {file} is for {before}, not {now}: give optimizer.lr too")
        if problems:
            raise UserError("; ".join(problems) + ".")
        if settings.init_from and not (own_data or settings.resume or settings.fork or settings.dry_run):
            self._require_data(settings)
        return settings

    def find_run_dir(self, settings: RunConfig) -> tuple[Path, list[Path]]:
        """The run's folder, and the similar runs that the command may have begun under an earlier release.

        Without `run_dir` the folder's name follows from the settings, so that the same command resumes.
        """
        if settings.run_dir:
            return Path(settings.run_dir).expanduser(), []
        presets = self.presets
        model = Path(settings.init_from).name if settings.init_from else presets["model"]
        name = self.inherited.name or presets["experiment"] or f"{model}-{presets['data'] or 'stdlib'}"
        run_dir = Path("runs", re.sub(r"[^A-Za-z0-9_.-]", "_", f"{name}-{settings_hash(settings)}"))
        if RunFolder(run_dir).has_steps():
            return run_dir, []
        given = [*self.inherited.file_keys, *self.keys]
        if presets["optimizer"]:
            given.append("optimizer.name")
        same, similar = earlier_runs(run_dir, settings, given)
        return (same, []) if same else (run_dir, similar)

    def _require_data(self, settings: RunConfig) -> None:
        """The default data suits a first run from scratch. Nobody means to tune a trained model on it."""
        named = self.presets["data"] or "data.source" in (*self.inherited.file_keys, *self.keys)
        if named or settings.data.source != "stdlib":
            return
        run_dir, similar = self.find_run_dir(settings)
        begun = [run_dir] if RunFolder(run_dir).has_steps() else similar
        raise UserError(
            f"there is no data to tune {settings.init_from} on: give data=files data.path=..., "
            "or data=stdlib for the source of Python's standard library."
            + "".join(f"\nTo go on with the run that has begun, give {resume_argument(run)}" for run in begun)
        )


def _idle_keys(settings: RunConfig) -> dict[str, str]:
    """The keys that do nothing with modes, each with the reason and the cure."""
    train, exact = settings.train, "does not apply to modes, whose likelihood is exact: leave it out"
    idle = {f"model.{name}": NEEDS_ENCODER for name in ENCODER_FIELDS} | {"train.particle_tokens": exact}
    idle |= {f"train.{name}": NEEDS_ENCODER for name in ENCODER_OPTIONS}
    if train.particles not in (0, TrainConfig.particles):  # these two say whether the run gets a pf_nll
        idle["train.particles"] = exact
    if not train.lora_embeddings:
        idle["optimizer.latent_lr"] = "does not apply to modes: optimizer.table_lr is their vectors' rate"
    if not settings.data.mask_documents:
        idle["data.mask_documents"] = "cannot be false, as with modes no document sees another: leave it out"
    return idle


def _inherit(
    file: Path | None, overrides: list[str], values: Mapping[str, Any], keys: list[str]
) -> Inherited:
    """What `--config`, `resume` and `fork` bring, less what the command line's presets replace."""
    settings = {key_of(override): override for override in overrides if "=" in override}
    starting = parse_values([settings[key] for key in _STARTING_KEYS if key in settings])
    starting |= {key: values[key] for key in _STARTING_KEYS if key in values}
    presets = {group: settings[group].partition("=")[2] for group in GROUPS if chooses(overrides, group)}
    search_path = [override for override in overrides if override.startswith(SEARCH_PATH)]

    inherited = Inherited()
    if file is not None:
        inherited = Inherited(file.stem, *read_config_file(file), sources=[file])
        if is_run_config(inherited.values):
            _start_again(inherited, file.parent, starting, keys)
        else:
            starting = {key: inherited.values.get(key) for key in _STARTING_KEYS} | starting
        if presets:
            drop_replaced(inherited.values, presets, preset_values(presets, search_path))
        inherited.file_keys = list(flatten(inherited.values))

    if starting.get("resume") or starting.get("fork"):
        run, stored = _stored_run(starting, [*inherited.file_keys, *keys])
        if presets := inherited.presets | presets:
            tokenizer = {key: stored["data"][key] for key in ("tokenizer", "vocab_size")}
            drop_replaced(stored, presets, preset_values(presets, search_path))
            stored["data"] |= tokenizer  # the weights know no other
        inherited.name = f"{run.absolute().name}-fork"
        inherited.values = merged(escaped(stored), inherited.values)
        inherited.sources.append(run / RUN_CONFIG)
    elif starting.get("cooldown") is not None:
        raise UserError("cooldown is the length of a fork: give fork=CHECKPOINT too.")

    for mapping in (f"model.{name}" for name in MODEL_MAPPINGS):  # Hydra cannot add an entry to a null
        if flatten(inherited.values).get(mapping, {}) is None and any(
            k.startswith(f"{mapping}.") for k in keys
        ):
            drop(inherited.values, mapping)
    return inherited


def _start_again(inherited: Inherited, run: Path, starting: Mapping[str, Any], keys: Collection[str]) -> None:
    """Makes the config.yaml of `run`, which `inherited` holds, begin that run anew."""
    values = inherited.values
    inherited.ignored_run_dir = None if "run_dir" in starting else values.get("run_dir")
    inherited.from_run, inherited.method = True, _method(values)
    add_newer_keys(values)
    drop_derived(values)
    if {"data", "data.tokenizer", "data.vocab_size"} & set(keys):
        drop(values, "model.vocab_size")
    if starting.get("resume") or starting.get("fork"):
        drop(values, "fork", "cooldown")
    elif values.get("fork") and not _same_folder(str(starting.get("run_dir")), run):
        values["fork"] = forked_checkpoint(run, values["fork"]) or values["fork"]
    inherited.values = escaped(values)


def _stored_run(starting: Mapping[str, Any], keys: list[str]) -> tuple[Path, Tree]:
    """The folder whose settings `resume` or `fork` starts from, and those settings."""
    resume, fork, run_dir = (
        starting.get(key) and Path(str(starting[key])).expanduser() for key in ("resume", "fork", "run_dir")
    )
    cooldown = starting.get("cooldown")
    if resume:
        if fork or cooldown is not None:
            raise UserError("resume goes on in a run's own folder, and fork in a new one: give one of them.")
        if not (resume / RECORD).is_file():
            fault = "is not a run folder" if resume.exists() else "does not exist"
            cure = (
                "fork= starts from a checkpoint" if enclosing_run(resume) else "`freetf runs` lists the runs"
            )
            raise UserError(f"resume={resume} {fault}: {cure}.")
        return resume, _stored_settings(resume, keys) | {"run_dir": str(resume)}
    assert fork
    # The same command resumes a fork that has begun, whatever has become of its parent.
    if (
        run_dir
        and list_checkpoints(run_dir)
        and RunFolder(run_dir).settings().get("fork") == str(fork.absolute())
    ):
        return run_dir, _stored_settings(run_dir, keys)
    run = enclosing_run(fork) or Parent.at(fork).folder.path
    stored = _stored_settings(run, keys)
    drop(stored, "fork", "cooldown", "logger.run_name", "logger.notes")
    if cooldown is None:
        return run, stored
    if clash := {"train.steps", "train.epochs", "train.tokens"} & set(keys):
        raise UserError(f"cooldown decides when the fork ends: leave out {min(clash)}.")
    return run, merged(stored, cooldown_settings(Parent.at(fork), cooldown))


def _stored_settings(run: Path, keys: list[str]) -> Tree:
    """A run's settings without any that name code, which a folder is never trusted with."""
    stored = RunFolder(run).settings()
    values, code = deepcopy(stored), code_keys(stored)
    sections = {key.partition(".")[0] for key in code}
    # The model and the module are checked later, as freetf.train may be handed them.
    if lacking := sorted(sections - {"model", "module"} - {key.partition(".")[0] for key in keys}):
        without = " ".join("tasks.names=[]" if name == "tasks" else f"{name}={{}}" for name in lacking)
        raise UserError(f"{custom_classes_message(run, stored)}\nTo do without them, give: {without}")
    drop(values, *code, *sections - {"model", "tasks"})
    add_newer_keys(values)
    drop_derived(values, custom_model="model" in sections)
    try:
        values["data"] = asdict(relocated(DataConfig(**values["data"]), run))
    except TypeError as error:
        raise UserError(f"{run / RUN_CONFIG} has data keys that this freetf lacks: upgrade it.") from error
    return values


def _method(values: Tree) -> str | None:
    """What a learning rate is chosen for, in words. The rate of one method ruins a run of another."""
    flat = flatten(values)
    optimizer = flat.get("optimizer.name")
    return f"{optimizer} with LoRA" if optimizer and flat.get("train.lora_rank") else optimizer


def _same_folder(first: str | Path, second: str | Path) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
