"""The planning tasks: a latent's design beside its controls, on a synthetic task or on text."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from freetf.data.synthetic import MARK, PLANNING_TASKS, PREFIX, PREFIX_LETTERS, RULES, TASKS, SyntheticCorpus
from freetf.errors import UserError
from freetf.experiments.controls import best_rate, controlled_experiment, deeper_baseline, time_ratio, tune
from freetf.experiments.report.plots import BLUE, INK, MUTED, drawing, png
from freetf.experiments.report.runs import without_folders
from freetf.experiments.runner import Trial
from freetf.inference.diagnostics import latent_reach
from freetf.inference.probes import MEASURES, complete, rules_covered, synthetic_agreement, validity
from freetf.inference.steering import Steering
from freetf.runs.folder import MODEL
from freetf.weights.loading import load

TEXT = "text"  # the task of any data that is not synthetic
TEMPERATURES = (0, 0.3, 0.6, 1)
SAMPLES, PROMPTS = 256, 64  # of the checks; of the rules, each with eight tries
REACH_TOKENS, REACH_DRAWS, FAR = 8192, 8, 8  # the far reach is summed from this distance on
LIKELIHOODS = ("nll", "pf_nll")

# A value for each measure, by its name and by the temperature of its samples, if there is a choice.
Measures = dict[tuple[str, float | None], float]


def run_planning_task(out: Path, overrides: Sequence[str], seeds: Sequence[int], jobs: int) -> dict[str, Any]:
    """Trains whatever `out` lacks, and returns what benchmark.json holds. `overrides` choose the task."""
    experiment = controlled_experiment(out, ["logger=none"], overrides, seeds, jobs)
    spec = experiment.base.spec
    task = spec.settings.data.task if spec.settings.data.source == "synthetic" else TEXT
    if task.endswith("_prefix"):
        raise UserError(f"{task} is a control, which is trained anyway: choose the task without a prefix.")
    if not spec.model.latent_bits:
        raise UserError("the baseline is trained anyway: leave out model.latent_bits=0.")
    if spec.model.has_modes:
        raise UserError("these tasks measure the encoder's latent: for modes, use `freetf compare`.")
    if task == TEXT and not spec.settings.train.particles:
        raise UserError("on text, models are compared by pf_nll: set train.particles above 0.")
    experiment.base.prepare()
    settings = experiment.base.spec.settings

    arms: dict[str, list[str]] = {"latent": []}
    tuning = {}
    if task != "paper":  # which asks only what the latent holds
        baseline = deeper_baseline(experiment)
        steps = max(1, round(time_ratio(experiment, baseline) * settings.train.steps))
        baseline.append(f"train.steps={steps}")
        tuning["baseline"] = tune(experiment, "baseline", baseline, "nll")
        arms["baseline"] = [*baseline, f"optimizer.lr={best_rate(tuning['baseline'])}"]
    if f"{task}_prefix" in TASKS:
        prefixed = [f"data.task={task}_prefix", f"data.seq_len={settings.data.seq_len + PREFIX}"]
        arms["baseline-prefix"] = [*arms["baseline"], *prefixed]

    measure = _measure_text if task == TEXT else _measure_task
    models = [
        {
            "name": name,
            "steps": trials[0].spec.settings.train.steps,
            "lr": trials[0].spec.settings.optimizer.lr,
            "measures": best_over_seeds([measure(trial) for trial in trials]),
        }
        for name, trials in experiment.train_seeds(arms, seeds).items()
    ]
    results = {"task": task, "overrides": without_folders(overrides), "seeds": list(seeds)}
    return results | {"tuning": tuning, "models": models}


def best_over_seeds(runs: Sequence[Measures]) -> dict[str, dict[str, Any]]:
    """Each measure's mean and standard error over seeds, at the temperature that is best for the model.

    Validity goes by the distinct valid samples, since one valid sample could be repeated for ever.
    """
    means, summary = {key: fmean(run[key] for run in runs) for key in runs[0]}, {}
    for name in dict.fromkeys(name for name, _ in runs[0]):
        judge = "distinct_valid" if name == "valid" else name
        best = max((key for key in means if key[0] == judge), key=means.__getitem__)[1]
        values = [run[name, best] for run in runs]
        error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        summary[name] = {"mean": fmean(values), "stderr": error, "temperature": best, "seeds": values}
    return summary


def _measure_text(trial: Trial) -> Measures:
    """A run's measures on text, in nats a token."""
    summary = trial.summary("pf_nll")
    if not trial.spec.model.latent_bits:
        return {("nll", None): summary["nll"]}
    sources = trial.prepare().validation(REACH_TOKENS).values()
    batches = [windows.batch(range(len(windows))) for windows in sources]
    rise = latent_reach(*load(trial.folder / MODEL), batches, draws=REACH_DRAWS).rise
    found: Measures = {(name, None): summary[name] for name in ("nll", "pf_nll", "latent_gain")}
    return found | {("far_reach", None): sum(filter(None, rise[FAR - 1 :]))}


def _measure_task(trial: Trial) -> Measures:
    """A run's measures on its synthetic task. Likelihoods are in nats a sequence."""
    folder, task, summary = trial.folder, trial.spec.settings.data.task, trial.summary()
    model, tokenizer = load(folder / MODEL)
    found: Measures = {("nll", None): summary["nll"] * TASKS[task].scored}
    if model.config.latent_bits:
        found["latent_gain", None] = summary["latent_gain"]
        if summary.get("pf_nll") is not None:
            found["pf_nll", None] = summary["pf_nll"] * TASKS[task].scored
    if task not in PLANNING_TASKS:
        agreement = synthetic_agreement(model, tokenizer)
        return found | {(name, None): agreement[name] or 0.0 for name in MEASURES}

    def samples(prompts: list[str], temperature: float, steering: Steering | None = None) -> list[str]:
        return complete(model, tokenizer, task, prompts, temperature=temperature, steering=steering, seed=0)

    if task == "checks":
        for t in TEMPERATURES:
            found |= {(name, t): x for name, x in validity(samples([MARK] * SAMPLES, t)).items()}
        return found
    prompts = _rule_prompts(task)
    found |= {("pass@8, sampled", t): rules_covered(prompts, samples(prompts, t)) for t in TEMPERATURES}
    if 2**model.config.latent_bits == RULES:
        each = Steering(codes=[[row % RULES] * model.config.max_seq_len for row in range(len(prompts))])
        found["pass@8, each latent", None] = rules_covered(prompts, samples(prompts, 0, each))
    elif not (model.config.latent_bits or task.endswith("_prefix")):
        found["pass@8, beam search", None] = rules_covered(prompts, _beams(folder, task, prompts[::RULES]))
    return found


def _rule_prompts(task: str) -> list[str]:
    """Held-out prompts, each eight times. Where there is a prefix, each of the eight has another."""
    texts = islice(SyntheticCorpus(task=task).validation_text(), PROMPTS)
    prompts = [text[: TASKS[task].prompt] for text in texts]
    if not task.endswith("_prefix"):
        return [prompt for prompt in prompts for _ in range(RULES)]
    return [letter * PREFIX + prompt[PREFIX:] for prompt in prompts for letter in PREFIX_LETTERS]


def _beams(folder: Path, task: str, prompts: list[str]) -> list[str]:
    """Each prompt's eight beams, by transformers' beam search."""
    from freetf.hf import FreetfForCausalLM, FreetfTokenizer

    model, tokenizer = (kind.from_pretrained(folder / MODEL) for kind in (FreetfForCausalLM, FreetfTokenizer))
    ids = torch.tensor(tokenizer(prompts)["input_ids"])
    beams = {"num_beams": RULES, "num_return_sequences": RULES, "do_sample": False}
    found = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=TASKS[task].scored, **beams
    )
    return tokenizer.batch_decode(found)


def draw_measures(results: Mapping[str, Any]) -> bytes:
    """A bar chart as PNG, of what `run_planning_task` returns."""
    text = results["task"] == TEXT
    left_out = () if text else ("latent_gain", "valid")  # no share; one that counts repeats
    units = ("Nats a token", "Nats") if text else ("Nats a sequence", "Share")
    bars = [
        (model["name"], name, found)
        for model in results["models"]
        for name, found in model["measures"].items()
        if name not in left_out
    ]
    panels = {
        f"{units[0]} (lower is better)": [bar for bar in bars if bar[1] in LIKELIHOODS],
        units[1]: [bar for bar in bars if bar[1] not in LIKELIHOODS],
    }
    with drawing(7, 1.3 + 0.32 * len(bars)) as figure:
        figure.suptitle(f"{results['task']}: means of {len(results['seeds'])} seeds, and each seed", size=11)
        grid = figure.subplots(2, height_ratios=[len(panel) for panel in panels.values()])
        for axes, (unit, panel) in zip(grid, panels.items(), strict=True):
            for place, (model, _, found) in enumerate(panel):
                axes.barh(place, found["mean"], color=BLUE if model == "latent" else MUTED, alpha=0.8)
                axes.plot(found["seeds"], [place] * len(found["seeds"]), ".", color=INK, markersize=4)
                axes.annotate(
                    f"{found['mean']:.2f}", (max(found["seeds"]), place), (6, -3), textcoords="offset points"
                )
            axes.set_yticks(range(len(panel)), [f"{model}: {name}" for model, name, _ in panel])
            axes.invert_yaxis()
            axes.set(xlabel=unit, xlim=(0, 1.1 if unit == "Share" else None))
        return png(figure)
