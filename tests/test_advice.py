from dataclasses import asdict

import pytest

from freetf.advice import Course, non_finite_cure
from freetf.config.schema import RunConfig, flatten
from freetf.model.config import FreeTransformerConfig

DEFAULTS = flatten(asdict(RunConfig()) | {"model": asdict(FreeTransformerConfig())})


def course(*stretches):
    """Each is 30 steps at a training loss, and a validation: (train, ce, KL in nats, gain)."""
    lines = [{"step": 0, "train/ce": 5.5}]
    for train, ce, kl, gain in stretches:
        lines += [{"step": len(lines) + i, "train/ce": train} for i in range(30)]
        held_out = {
            "nll": ce + kl,
            "ce": ce,
            "kl_bits": kl / 0.693,
            "latent_gain": gain,
            "prior_ce": ce + gain,
        }
        lines[-1] |= {f"val/{name}": value for name, value in held_out.items()}
    return Course(256, lines)


def advice(found, **settings):
    changed = {key.replace("__", "."): value for key, value in settings.items()}
    return " ".join(found.warnings(DEFAULTS | changed).values())


def test_a_healthy_run_gets_no_advice_even_after_a_spike():
    found = course(*((ce, ce, 0.3, 0.2) for ce in (4, 3, 2.5, 2, 2.02)))
    for step in (151, 152):
        found.add({"step": step, "train/ce": 50.0})
    assert advice(found) == "" and found.setback() is None


@pytest.mark.parametrize("bits", [0, 16])
def test_a_run_that_blew_up_is_told_only_that_even_if_its_loss_came_down(bits):
    found = course((285, 170, 11, 0), (4.5, 4.2, 11, 0))
    text = advice(found, optimizer__lr=5, model__latent_bits=bits)
    assert "reached 285.0" in text and text.endswith("Try a lower optimizer.lr (now 5).")
    text = advice(found, optimizer__clip=None, optimizer__warmup_steps=0)
    assert "optimizer.warmup_steps above 0" in text and "optimizer.clip=1" in text


def test_a_worse_validation_is_put_down_to_its_cause():
    overfit = course((2.5, 2.7, 0.3, 0), (2.0, 3.0, 0.3, 0))
    assert "overfits" in advice(overfit) and "more steps" not in advice(overfit)
    assert "nll 3.300, against 3.000 at step 30" in overfit.setback()
    assert "overfits" in advice(course((0.1, 4.7, 0.3, 0.2)))
    assert "unstable" in advice(course((2.5, 2.5, 0.3, 0.2), (3.5, 3.5, 0.3, 0.2)))
    looser = course((2.5, 2.5, 0.1, 0.1), (2.2, 2.2, 0.9, 0.4))
    assert advice(looser) == "" and looser.setback() is None
    assert course((2.5, 2.5, 0.1, 0.1), (2.2, 2.7, 0.9, 0.4)).setback()  # the KL does not hide a real one


def test_validations_on_other_windows_or_during_a_delay_are_not_judged():
    found = course((2.5, 2.0, 0.3, 0.2))
    found.add({"step": 31, "train/ce": 2.0, "val/nll": 3.3, "val/ce": 3.0, "val/scored_tokens": 4096})
    assert advice(found) == "" and found.setback() is None
    delayed = course((0.5, 3.0, 0.3, 0))
    assert advice(delayed) and not advice(delayed, train__latent_delay=4)


def test_the_cures_for_an_ignored_latent_leave_out_what_is_followed_or_cannot_help():
    ignored = course((3, 3, 0.33, 0))
    assert advice(ignored).endswith(
        "a higher model.free_bits, model.free_bits_scope=sequence, or more steps."
    )
    assert "latent_init=live" in advice(ignored, model__latent_init="plain")
    assert "optimizer=muon" in advice(ignored, optimizer__lr=5e-3)
    designed = advice(ignored, model__kl_floor=0.5, model__latent_span=0)
    assert "kl_floor=0" in designed and "latent_residual=true" in designed and "scope" not in designed
    assert "a higher train.final_free_bits" in advice(ignored, train__final_free_bits=1)
    assert advice(ignored, model__free_bits=4, model__free_bits_scope="sequence").endswith("Try more steps.")
    assert advice(ignored, model__free_bits=0).endswith("Try a model.free_bits above 0.")
    assert advice(course((3, 3, 9, 0))).endswith("Try a lower optimizer.lr (now 0.0003).")


def test_the_rate_is_not_blamed_for_a_loss_that_was_never_finite():
    assert "lower optimizer.lr" in non_finite_cure(DEFAULTS, ever_finite=True)
    assert "optimizer.lr" not in non_finite_cure(DEFAULTS, ever_finite=False)
