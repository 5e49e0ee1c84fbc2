"""Another framework's file as a chain. PyTorch's pickles need torch, so `nn.checkpoints` reads those."""

from pathlib import Path
from typing import Any

from gatework.convert import foreign
from gatework.runtime.chain import Chain


def read(path: Path, layer: str | None = None, /, **options: Any) -> Chain:
    match format_of(path):
        case "onnx":
            foreign.require("onnx")
            from gatework.convert.from_onnx import model

            return model.read(path, layer, options).chain
        case "keras":
            foreign.require("h5py")
            from gatework.convert.from_keras import model as keras_model

            return keras_model.read(path, layer, options)
        case _:
            from gatework.convert import torch_weights

            return torch_weights.from_safetensors(path, layer, options).chain


def format_of(path: Path) -> str:
    formats = {".onnx": "onnx", ".keras": "keras", ".h5": "keras", ".hdf5": "keras", ".safetensors": "weights"}
    if path.suffix.lower() not in formats:
        raise ValueError(
            f"{path} is not a gatework model file, and its name does not say what else it is. "
            f"A model from another framework must end in {', '.join(formats)}, .pt or .pth"
        )
    return formats[path.suffix.lower()]
