"""LoRA on a saved GPT-2 with `Trainer`: some steps, then the rest from their checkpoint.

Prints the losses. The arguments are the model's folder, one for checkpoints, "cpu" or "remote", and
"float32" or "bf16".
"""

import json
import sys

import torch

# As on a Mac, in a notebook whose libraries have already looked for a device.
saved, folder, where, precision = sys.argv[1:]
if where == "remote":
    torch.backends.mps.is_built = lambda: True
    torch._C._mps_is_available = lambda: True
    torch.backends.mps.is_available.cache_clear()

import accelerate  # noqa: E402
import peft  # noqa: E402
import transformers  # noqa: E402

import teletensor  # noqa: E402

if where == "remote":
    assert transformers.utils.is_torch_mps_available()
    assert accelerate.PartialState().device.type == "mps"
    teletensor.use_as_cuda()

NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
tokens = torch.randint(1000, (4, 16), generator=torch.Generator().manual_seed(0)).repeat(3, 1)
dtypes = set()


def train(resume_from):
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(saved, **NO_DROPOUT)
    base.transformer.h[0].mlp.register_forward_hook(lambda *call: dtypes.add(str(call[2].dtype)))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 3e-2},
        **{"per_device_train_batch_size": 2, "bf16": precision == "bf16", "report_to": []},
        use_cpu=where == "cpu",
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume_from)
    assert {parameter.device.type for parameter in model.parameters()} == {where}
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


results = {"losses": train(None)}
if where == "remote":
    results["resumed"] = train(f"{folder}/checkpoint-3")
    results["ops"] = teletensor.stats().ops
print("\n" + json.dumps(results | {"dtypes": sorted(dtypes)}))
