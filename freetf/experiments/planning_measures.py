"""What a planning benchmark measures of one finished run."""

from itertools import islice
from pathlib import Path
from typing import Any

import torch

from freetf.data.corpus import Corpus
from freetf.data.planning import MARK, PLANNING_TASKS, PREFIX, PREFIX_LETTERS, RULES
from freetf.data.synthetic import TASKS, SyntheticCorpus
from freetf.errors import UserError
from freetf.inference.diagnostics import latent_reach
from freetf.inference.planning_probes import complete, rules_covered, validity
from freetf.inference.probes import MEASURES, synthetic_agreement
from freetf.inference.steering import Steering
from freetf.runs.folder import MODEL
from freetf.weights.loading import load

TEMPERATURES = (0, 0.3, 0.6, 1)
SAMPLES, PROMPTS = 256, 64  # of the checks; of the rules, each with eight tries
REACH_TOKENS, REACH_DRAWS, FAR = 8192, 8, 8  # the far reach is summed from this distance on

# A value for each measure, by its name and by the temperature of its samples, if there is a choice.
Measures = dict[tuple[str, float | None], float]


def measure_text(folder: Path, corpus: Corpus, summary: dict[str, Any]) -> Measures:
    """In nats a token."""
    if summary.get("pf_nll") is None:
        raise UserError(f"{folder} has no pf_nll. Once the cause is gone, the same command resumes.")
    model, tokenizer = load(folder / MODEL)
    found: Measures = {("nll", None): summary["nll"]}
    if not model.config.latent_bits:
        return found
    batches = [windows.batch(range(len(windows))) for windows in corpus.validation(REACH_TOKENS).values()]
    rise = latent_reach(model, tokenizer, batches, draws=REACH_DRAWS).rise
    return found | {
        ("pf_nll", None): summary["pf_nll"],
        ("latent_gain", None): summary["latent_gain"],
        ("far_reach", None): sum(filter(None, rise[FAR - 1 :])),
    }


def measure_task(folder: Path, task: str, summary: dict[str, Any]) -> Measures:
    """Likelihoods are in nats a sequence."""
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
        for heat in TEMPERATURES:
            found |= {(name, heat): x for name, x in validity(samples([MARK] * SAMPLES, heat)).items()}
        return found
    prompts = _rule_prompts(task)
    found |= {
        ("pass@8, sampled", heat): rules_covered(prompts, samples(prompts, heat)) for heat in TEMPERATURES
    }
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
    from freetf.hf import FreetfForCausalLM, FreetfTokenizer

    model, tokenizer = (kind.from_pretrained(folder / MODEL) for kind in (FreetfForCausalLM, FreetfTokenizer))
    ids = torch.tensor(tokenizer(prompts)["input_ids"])
    beams = {"num_beams": RULES, "num_return_sequences": RULES, "do_sample": False}
    found = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=TASKS[task].scored, **beams
    )
    return tokenizer.batch_decode(found)
