from freetf.advice import TrainingHistory


def history(*stretches):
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
    return TrainingHistory(256, lines)


def advice(found, delayed=False):
    return " ".join(found.problems(judge_latent=True, delayed=delayed).values())


def test_a_healthy_run_gets_no_advice_even_after_a_spike():
    found = history(*((ce, ce, 0.3, 0.2) for ce in (4, 3, 2.5, 2, 2.02)))
    for step in (151, 152):
        found.add({"step": step, "train/ce": 50.0})
    assert advice(found) == "" and found.setback() is None


def test_a_run_that_blew_up_is_told_only_that_even_if_its_loss_came_down():
    (text,) = history((285, 170, 11, 0), (4.5, 4.2, 11, 0)).problems(judge_latent=True).values()
    assert "reached 285.0" in text and "Try a lower optimizer.lr" in text


def test_a_worse_validation_is_put_down_to_its_cause():
    overfit = history((2.5, 2.7, 0.3, 0), (2.0, 3.0, 0.3, 0))
    assert "overfits" in advice(overfit)
    assert "nll 3.300, against 3.000 at step 30" in overfit.setback()
    assert "overfits" in advice(history((0.1, 4.7, 0.3, 0.2)))
    assert "unstable" in advice(history((2.5, 2.5, 0.3, 0.2), (3.5, 3.5, 0.3, 0.2)))
    looser = history((2.5, 2.5, 0.1, 0.1), (2.2, 2.2, 0.9, 0.4))
    assert advice(looser) == "" and looser.setback() is None
    assert history((2.5, 2.5, 0.1, 0.1), (2.2, 2.7, 0.9, 0.4)).setback()  # the KL does not hide a real one


def test_validations_on_other_windows_or_during_a_delay_are_not_judged():
    found = history((2.5, 2.0, 0.3, 0.2))
    found.add({"step": 31, "train/ce": 2.0, "val/nll": 3.3, "val/ce": 3.0, "val/scored_tokens": 4096})
    assert advice(found) == "" and found.setback() is None
    delayed = history((0.5, 3.0, 0.3, 0))
    assert advice(delayed) and not advice(delayed, delayed=True)


def test_each_failure_of_the_latent_has_its_cure_once_the_latent_is_judged():
    cures = {
        (3, 3, 0.001, 0): ("collapsed", "a higher model.free_bits"),
        (3, 3, 0.33, 0): ("ignores the latent", "more steps"),
        (0.1, 0.1, 4, 6): ("autoencoder", "a lower model.free_bits"),
    }
    for stretch, words in cures.items():
        assert all(word in advice(history(stretch)) for word in words)
        assert history(stretch).problems(judge_latent=False) == {}


def test_modes_are_judged_by_their_codes_once_enough_examples_are_held_out():
    def told(bits, shares, examples):
        found = history((2.5, 2.5, 0.001, 0.005))  # which an encoder would be warned of
        found.last |= {"code_bits": bits, "scored_examples": examples}
        found.last |= {f"code_share/{code}": share for code, share in enumerate(shares)}
        return advice(found)

    assert told(0.7, [0.8, 0.2], 100) == ""
    assert "all alike" in told(0.02, [0.5, 0.5], 100)
    assert "the code 1 or 3." in told(1.0, [0.5, 0.001, 0.499, 0.0], 100)
    assert told(1.0, [0.5, 0.0, 0.5, 0.0], 10) == told(0.0, [1.0, 0.0], 1) == ""
