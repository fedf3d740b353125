"""`python without_freetf.py FOLDER CONVERSATION`: uses an export, and writes what it saw to found.json."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
import trl
from datasets import Dataset

ONE_STEP = {
    "max_steps": 1,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
}


def learns(trainer):
    """Whether a step changes the weights, and leaves them finite."""
    trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    before = torch.nn.utils.parameters_to_vector(trained).detach()
    trainer.train()
    after = torch.nn.utils.parameters_to_vector(trained)
    return bool(after.isfinite().all()) and not torch.equal(before, after)


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def main(folder, prompt):
    good, bad = ([{"role": "assistant", "content": text}] for text in ("Japan.", "No idea."))
    replies = Dataset.from_list([{"prompt": prompt, "completion": good}] * 4)
    pairs = Dataset.from_list([{"prompt": prompt, "chosen": good, "rejected": bad}] * 4)
    chat = transformers.pipeline("text-generation", folder)
    found = {"reply": chat(prompt, max_new_tokens=8)[0]["generated_text"][-1]["content"]}
    adapted = peft.get_peft_model(chat.model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    for name, model in (("peft", adapted), ("sft", folder)):
        found[name] = learns(trl.SFTTrainer(model, trl.SFTConfig(name, **ONE_STEP), train_dataset=replies))
    found["dpo"] = learns(trl.DPOTrainer(folder, args=trl.DPOConfig("dpo", **ONE_STEP), train_dataset=pairs))
    settings = trl.GRPOConfig("grpo", num_generations=4, max_completion_length=4, **ONE_STEP)
    prompts = replies.select_columns("prompt")
    found["grpo"] = learns(trl.GRPOTrainer(folder, first_token, settings, train_dataset=prompts))
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    assert "freetf" not in sys.modules
    sys.modules["freetf"] = None  # so importing it fails
    main(sys.argv[1], json.loads(sys.argv[2]))
