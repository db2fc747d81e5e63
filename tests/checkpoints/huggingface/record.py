"""Records what transformers makes of each case: python -m tests.checkpoints.huggingface.record"""

import json
import tempfile
from pathlib import Path

import safetensors.numpy
import torch
import transformers

from tests.checkpoints.huggingface import cases


def open_in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def logits_of(model, tokens=cases.TOKENS):
    with torch.inference_mode():
        return model(torch.tensor(tokens)).logits.numpy()


def record(case, folder):
    """Returns what is stored of the case, and its model."""
    config = cases.published_config(case)
    cases.write_folder(folder / "blank", config, {})
    blank = transformers.AutoConfig.from_pretrained(folder / "blank")
    transformers.AutoModelForCausalLM.from_config(blank).save_pretrained(folder / "saved")
    saved = safetensors.numpy.load_file(folder / "saved" / "model.safetensors")
    tensors = {name: cases.draw(case, name, saved[name].shape) for name in sorted(saved)}
    stored = {
        "saved_config": json.loads((folder / "saved" / "config.json").read_text()),
        "tensors": {name: x.shape for name, x in tensors.items()},
    }
    return stored, open_in_transformers(cases.write_folder(folder / "published", config, tensors))


if __name__ == "__main__":
    lines, logits = [], {}
    for case in cases.CASES:
        with tempfile.TemporaryDirectory() as folder:
            stored, model = record(case, Path(folder))
            lines.append(f"{json.dumps(case)}: {json.dumps(stored)}")
            logits[case] = logits_of(model)
    cases.RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    safetensors.numpy.save_file(logits, cases.LOGITS)
