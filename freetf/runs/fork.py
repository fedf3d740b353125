"""A run that branches off from another's checkpoint. Importing this does not load torch.

The fork takes the checkpoint into its own folder, and from then on is a run that resumes.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from freetf.config.identity import changed_data, changed_data_keys, changes, fork_conflicts, require_classes
from freetf.config.keys import ramp
from freetf.config.schema import MODES_LR, RunConfig
from freetf.config.stored import relocated
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.order import SampleOrder
from freetf.distributed import is_first_rank
from freetf.errors import UserError
from freetf.runs.folder import RECORD, RunFolder, RunState, enclosing_run, read_state
from freetf.weights import checkpoint
from freetf.weights.locating import find_run, resolve, stored_step

log = logging.getLogger(__name__)

_RATES = ("lr", "muon_lr", "latent_lr", "table_lr")


@dataclass
class Parent:
    """The checkpoint that a fork starts from, and its run."""

    folder: RunFolder
    checkpoint: Path
    settings: dict[str, Any]
    record: dict[str, Any]
    state: RunState
    held_out: bool = False  # whether `compare_data` has found the fork's validation text to be untrained

    @classmethod
    def at(cls, name: str | Path) -> Self:
        """The parent at a checkpoint, at a run's newest one, or at the one of a model folder's step."""
        path = Path(name).expanduser()
        run = enclosing_run(path) or (path.exists() and find_run(path.resolve()))
        if not run:
            if not path.exists():
                raise UserError(f"fork={name} does not exist: give a checkpoint or a run folder.")
            raise UserError(
                f"fork={name} is not in a run folder, which has the settings and the optimizer's state: "
                "init_from starts from weights alone."
            )
        saved = checkpoint.list_checkpoints(run)
        if (path / RECORD).is_file():  # whatever has become of its model/
            source = saved.get(max(saved, default=0))
        else:
            gone = path.name.startswith("step_") and not path.exists()
            source = None if gone else saved.get(stored_step(resolve(path.absolute())))
        if source is None:
            kept = ", ".join(found.name for found in list(saved.values())[-8:])
            cure = f"the newest that {run} has are {kept}" if kept else "init_from starts from weights alone"
            raise UserError(f"there is no checkpoint for fork={name}: {cure}.")
        folder = RunFolder(run)
        state = replace(read_state(source), samples=position_at(source)[1])
        return cls(folder, source, folder.settings(), folder.record(), state)

    def refuse_if_unfit(self, run_dir: Path, settings: Mapping[str, Any]) -> None:
        """Refuses resolved settings with which a run cannot go on from the checkpoint."""
        if run_dir.resolve().is_relative_to(self.folder.path.resolve()):
            raise UserError(f"a fork leaves {self.folder.path} as it is: choose a run_dir outside it.")
        require_classes(self.folder.path, self.settings, settings)
        if refused := fork_conflicts(self._relocated_settings(), settings):
            raise UserError(
                f"a fork keeps its parent's model, tokenizer and kind of optimizer: {'; '.join(refused)}. "
                "Leave that out, or start from the weights alone with init_from."
            )
        data_keys, train = changed_data_keys(self._relocated_settings(), settings), settings["train"]
        if (train["epochs"] and data_keys) or (train["tokens"] and "data.seq_len" in data_keys):
            raise UserError(
                "train.epochs and train.tokens count from the parent's first step, which read other windows: "
                "give train.steps."
            )
        if settings["cooldown"] and train["steps"] != self.state.step + settings["cooldown"]:
            raise UserError(
                f"cooldown={settings['cooldown']} from {self.checkpoint} does not end at step "
                f"{train['steps']}: give fork= the checkpoint that you mean."
            )
        if not (train["epochs"] or train["tokens"]):
            self._require_steps(train["steps"])

    def compare_data(self, data: DataConfig) -> dict[str, str]:
        """What the fork's `data` keeps of the parent's fingerprint, and the text that it cannot hold out."""
        from freetf.runs.held_out import avoiding_trained, same_places  # here, as it loads the readers

        if self.folder.has_own_loader():
            return {}
        kept = self.record["fingerprint"] if same_places(data, self._relocated_data()) else {}
        fingerprint, self.held_out = avoiding_trained(self.folder, data, kept)
        if not self.held_out and is_first_rank():
            log.warning(f"the fork's validation text may include text that {self.folder.path} trained on.")
        return fingerprint

    def copy_checkpoint_to(
        self, folder: RunFolder, settings: Mapping[str, Any], fingerprint: Mapping[str, str], parameters: int
    ) -> None:
        """Begins the fork in `folder`, with the checkpoint as its first. The caller holds the lock."""
        self._require_steps(settings["train"]["steps"])
        checkpoint.verify(self.checkpoint)
        order = self._source_offsets(DataConfig(**settings["data"]), fingerprint)
        # The parent's results, and the checkpoints that they point to, stay with the parent.
        state = replace(self.state, order=order, best_step=None, best_nll=None, summary={}, milestones=[])
        if state.lora and (base := state.lora["base"]) and base["from_run"]:
            from_fork = os.path.relpath(self.folder.path.resolve() / base["from_run"], folder.path.resolve())
            state.lora = state.lora | {"base": base | {"from_run": from_fork}}
        parent = {"run": str(self.folder.path.absolute()), "id": self.record["id"], "step": state.step}
        folder.begin(
            settings, fingerprint, parameters, RunState(), {"parent": parent | {"held_out": self.held_out}}
        )
        target = checkpoint.checkpoint_path(folder.path, state.step)
        checkpoint.copy_checkpoint(self.checkpoint, target, asdict(state))

    def describe(self, settings: Mapping[str, Any], fingerprint: Mapping[str, str]) -> str:
        """A line on what the fork changes."""
        listed = [
            f"{key} ({_short(before)}, now {_short(after)})" if key != "data.sources" else key
            for key, (before, after) in changes(self._relocated_settings(), settings).items()
            if key not in ("fork", "cooldown", "run_dir", "train.stop_at")
        ]
        if change := changed_data(self.record["fingerprint"], fingerprint):
            listed.append(change)
        return f"Forking {self.checkpoint}, with " + ("; ".join(listed) or "nothing changed")

    def learning_rate(self) -> float | None:
        """`optimizer.lr` as the schedule had scaled it at the checkpoint's step, by the run's log."""
        lines = (line for line in self.folder.stream_metrics() if line["step"] == self.state.step)
        return next(lines, {}).get("train/lr")

    def ramped(self, key: str) -> float:
        """`free_bits` or `kl_floor` at the checkpoint's step."""
        first, train = self.settings["model"].get(key, 0.0), self.settings["train"]
        return ramp(first, train.get(f"final_{key}"), self.state.step, train["steps"])

    def _require_steps(self, steps: int) -> None:
        if steps <= self.state.step:
            raise UserError(
                f"{self.checkpoint} is at step {self.state.step}, and the fork would end at step {steps}: "
                "steps count from the parent's start, so raise train.steps, or give cooldown=STEPS."
            )

    def _relocated_data(self) -> DataConfig:
        """The parent's data keys, with the places that its files have now."""
        return relocated(DataConfig(**self.settings["data"]), self.folder.path)

    def _relocated_settings(self) -> dict[str, Any]:
        return self.settings | {"data": asdict(self._relocated_data())}

    def _source_offsets(self, data: DataConfig, fingerprint: Mapping[str, str]) -> dict[str, list[int]]:
        """Each source's shuffle and offset: it goes on where the parent left it, a new one at its start."""
        before, samples = self.record["fingerprint"], self.state.samples or 0
        if fingerprint == before:
            return self.state.order
        if "weights" not in fingerprint:  # endless data, or the caller's own
            return {}
        old, new = self._relocated_data().parts() if "weights" in before else {}, data.parts()
        reached = {}
        for number, (name, supplied) in enumerate(_supplied(old, samples).items()):
            shuffle, offset = self.state.order.get(name, (number, 0))
            reached[name] = shuffle, supplied + offset
        order = {}
        for number, (name, supplied) in enumerate(_supplied(new, samples).items()):
            alike = [other for other in old if old[other].place == new[name].place]
            if not alike and fingerprint["documents"] == before.get("documents"):  # it has moved
                alike = list(old)[number : number + 1]
            shuffle, position = reached[name if name in alike else alike[0]] if alike else (number, 0)
            order[name] = [shuffle, position - supplied]
        return order


def find_parent(settings: RunConfig, folder: RunFolder) -> Parent | None:
    """The parent of a fork that has yet to begin in `folder`."""
    return Parent.at(settings.fork) if settings.fork and not folder.has_steps() else None


def position_at(path: Path) -> tuple[int, int]:
    """The step of a run's checkpoint, and the samples that had been seen by then."""
    state = read_state(path)
    if state.samples is not None:
        return state.step, state.samples
    return state.step, state.step * RunFolder(path.parent.parent).settings()["train"]["batch_size"]


def forked_checkpoint(run: Path, name: str | None) -> str | None:
    """The checkpoint that `run` began from with fork=`name`. A run and RUN/best have since moved on."""
    folder = RunFolder(run)
    if not (name and (run / RECORD).is_file() and folder.settings().get("fork") == name):
        return None
    parent = folder.record().get("parent")
    return parent and str(checkpoint.checkpoint_path(Path(parent["run"]), parent["step"]))


def cooldown_settings(parent: Parent, steps: Any) -> dict[str, Any]:
    """A cooldown's keys: the rates fall linearly to the parent's final ones, and the KL's price stays."""
    if type(steps) is not int or steps < 1:
        raise UserError(f"cooldown must be a positive number of steps, not {steps}.")
    optimizer = parent.settings["optimizer"]
    if parent.settings["model"].get("latent_posterior") == "exact":  # their default does not follow `lr`
        optimizer = optimizer | {"table_lr": optimizer["table_lr"] or MODES_LR}
    if not (rate := parent.learning_rate()):
        raise UserError(
            f"the log of {parent.folder.path} has no learning rate above 0 at step {parent.state.step}, "
            "so there is none to cool down from: fork another checkpoint."
        )
    share = rate / optimizer["lr"]
    schedule = {"schedule": "constant", "warmup_steps": 0, "decay_steps": steps}
    schedule["final_lr"] = min(1.0, optimizer["final_lr"] / share)
    return {
        "model": {key: parent.ramped(key) for key in ("free_bits", "kl_floor")},
        "train": {
            "steps": parent.state.step + steps,
            "epochs": None,
            "tokens": None,
            "final_free_bits": None,
            "final_kl_floor": None,
        },
        "optimizer": schedule | {key: optimizer[key] * share for key in _RATES if optimizer.get(key)},
    }


def _short(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _supplied(sources: Mapping[str, SourceConfig], samples: int) -> dict[str, int]:
    """How many of a run's first `samples` each source gives."""
    weights = [getattr(source, "weight", 1.0) for source in sources.values()]
    order = SampleOrder([1] * len(weights), [w / sum(weights) for w in weights]) if weights else None
    return dict(zip(sources, order.supplied(samples) if order else (), strict=True))
