"""The likeliest of N continuations that differ only in their latents.

python examples/best_of_n.py runs/a "def main(" 16
"""

import sys
from statistics import fmean

import freetf

if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit("Give a run or model folder, a prompt, and the number of samples.")
    path, prompt, count = sys.argv[1:]
    model, tokenizer = freetf.load(path)

    # Greedy tokens leave every choice to the latents, and each repeat of a prompt draws its own.
    samples = freetf.generate(
        model, tokenizer, [prompt] * int(count), max_new_tokens=40, temperature=0, seed=0
    )

    # The mean, since a sum would favour the samples that end early.
    samples.sort(key=lambda sample: fmean(sample.log_probs), reverse=True)
    for sample in samples:
        print(f"{fmean(sample.log_probs):.3f} nats a token: {sample.text!r}")
    print(f"\nThe best:\n{prompt}{samples[0].text}")
