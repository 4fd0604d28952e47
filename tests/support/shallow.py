"""SmolLM2 cut short, for tests of bits and not of sense.

It has the real tokenizer, shapes and values. A step of its three layers takes the paths that one of 30 does.
"""

import re
import shutil

from safetensors.torch import load_file, save_file

import creche
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from support import MODEL
from support.checkpoints import edit_config

NUM_LAYERS = 3


def save_shallow(folder):
    (file,) = find_checkpoint(MODEL, creche.Options()).files
    for path in file.parent.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    edit_config(folder, num_hidden_layers=NUM_LAYERS)
    kept = {name: tensor for name, tensor in load_file(file).items() if _layer_of(name) < NUM_LAYERS}
    save_file(kept, folder / file.name, {"format": "pt"})
    return folder


def _layer_of(name):
    match = re.search(r"layers\.(\d+)", name)
    return int(match[1]) if match else 0
