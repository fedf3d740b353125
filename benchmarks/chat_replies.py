"""`python -m benchmarks.chat_replies [MODEL]`: whether an import replies as the original does."""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import freetf
from freetf.console import echo

LIMIT = 48  # tokens in a reply
CONVERSATIONS = [
    [("user", "What is the capital of France?")],
    [("system", "You are a travel guide."), ("user", "What should I do in Oslo?")],
    [("user", "My name is Zoë."), ("assistant", "Hello, Zoë!"), ("user", "What is my name?")],
    [("user", "Write a Python function that adds two numbers.")],
]

if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = freetf.from_pretrained(name)
    original: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    renderer, equal = AutoTokenizer.from_pretrained(name), 0
    for turns in CONVERSATIONS:
        messages = [{"role": role, "content": content} for role, content in turns]
        (ours,) = freetf.generate(model, tokenizer, [messages], temperature=0, max_new_tokens=LIMIT)
        inputs: Any = renderer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = original.generate(**inputs, do_sample=False, max_new_tokens=LIMIT)
        theirs = ids[0, inputs["input_ids"].shape[1] :].tolist()
        same = ours.tokens == (theirs[:-1] if ours.finish == "eos" else theirs)  # ours lacks the end marker
        equal += same
        echo(f"{'equal' if same else 'DIFFERENT'} ({len(ours.tokens)} tokens, {ours.finish}): {ours.text!r}")
    echo(f"{equal} of {len(CONVERSATIONS)} replies equal transformers'")
    sys.exit(equal < len(CONVERSATIONS))
