"""A real model's steps, for `workload=train` and `workload=eval`."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from dlprof.config import targets
from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.instrument.loaders.describe import length
from dlprof.instrument.loaders.devices import Consume
from dlprof.instrument.objects.datasets import layers
from dlprof.trial.build import Trial
from dlprof.trial.pace import waiting_for_ranks

INPUT_KEYS = ("image", "images", "img", "pixel_values", "input", "inputs", "x", "data")
TARGET_KEYS = ("label", "labels", "target", "targets", "y")
WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "module")
IMAGENET_CLASSES = 1000
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Model:
    """The configured model, with its loss, optimizer and mixed precision."""

    def __init__(self, trial: Trial, dataset: Any, trains: bool, amp: bool | str) -> None:
        trial.session.announce("building the model")
        trial.seed()
        config, device = dict(trial.config["model"]), trial.device.torch
        self._loss = targets.function(config.pop("loss"))
        optimizer, checkpoint = config.pop("optimizer"), config.pop("checkpoint", None)
        self._module = self._shared = _build(config, dataset).to(device)
        if checkpoint:
            _load_weights(self._module, Path(checkpoint).expanduser())
        default = torch.float16 if device.type == "cuda" else torch.bfloat16
        precision = PRECISIONS.get(str(amp), default)
        self._autocast = torch.autocast(device.type, precision, enabled=bool(amp))
        self.shares_gradients = trains and trial.session.ranks > 1
        if trains:
            needs_scaling = bool(amp) and precision is torch.float16
            self._scaler = torch.GradScaler(device.type, enabled=needs_scaling)
            self._optimizer = targets.factory(optimizer)(self._module.parameters())
        if self.shares_gradients:
            with waiting_for_ranks(trial.session):
                self._shared = DistributedDataParallel(self._module)

    def train(self, batch: Any) -> None:
        if not self._module.training:
            self._module.train()
        self._optimizer.zero_grad(set_to_none=True)
        with self._autocast:
            loss = self._loss_of(batch)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def evaluate(self, batch: Any) -> None:
        if self._module.training:
            self._module.eval()
        with torch.inference_mode(), self._autocast:
            if self._loss is None and isinstance(batch, Mapping):
                self._module(**batch)
            else:
                self._module(_split(batch)[0])

    def _loss_of(self, batch: Any) -> Any:
        if self._loss is None and isinstance(batch, Mapping):
            return _own_loss(self._shared(**batch))
        inputs, labels = _split(batch)
        if labels is None:
            raise _unusable(batch)
        if self._loss is None or isinstance(inputs, list):  # detection models return their losses
            return _own_loss(self._shared(inputs, labels))
        return self._loss(self._shared(inputs), labels)


def trace(consume: Consume, batches: Iterator[Any], steps: int, path: Path | None) -> None:
    """Take more steps under torch.profiler. Every rank takes them, and one writes the file."""
    with torch.profiler.profile() as profiler:
        for batch in itertools.islice(batches, steps):
            with torch.profiler.record_function("step"):
                consume(batch)
    if path:
        profiler.export_chrome_trace(str(path))


def _build(config: Config, dataset: Any) -> torch.nn.Module:
    if config.get("num_classes") == "auto":
        classes = (length(getattr(layer, "classes", ())) or 0 for layer in layers(dataset))
        config["num_classes"] = max(IMAGENET_CLASSES, *classes)
    if config["_target_"].startswith("torchvision.models.detection."):
        config.setdefault("weights_backbone", None)  # which would be a download
    model = targets.create(config)
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"model._target_ gave a {type(model).__name__}, not a torch.nn.Module.")
    return model


def _load_weights(module: torch.nn.Module, path: Path) -> None:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            weights: Any = load_file(path)
        else:
            weights = torch.load(path, map_location="cpu", weights_only=True)
        weights = next(
            (weights[k] for k in WEIGHT_KEYS if isinstance(weights.get(k), Mapping)), weights
        )
        for prefix in ("module.", "_orig_mod."):  # as DDP and torch.compile save them
            torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(weights, prefix)
        module.load_state_dict(weights)
    except Exception as error:
        detail = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"model.checkpoint: {path} does not hold this model's weights: {detail}"
        ) from None


def _split(batch: Any) -> tuple[Any, Any]:
    """Return a batch's inputs and labels. Inputs are a list where images differ in size."""
    if isinstance(batch, Mapping):
        inputs, labels = (
            next((batch[k] for k in keys if k in batch), None) for keys in (INPUT_KEYS, TARGET_KEYS)
        )
    elif not isinstance(batch, list | tuple):
        inputs, labels = batch, None
    elif isinstance(batch[0], Mapping) and "image" in batch[0]:  # a dict for each image
        inputs, labels = [each["image"] for each in batch], list(batch)
    else:
        inputs, labels = (*batch, None)[:2]
    if isinstance(inputs, list | tuple) and all(isinstance(x, torch.Tensor) for x in inputs):
        return [_as_float(x) for x in inputs], labels
    if not isinstance(inputs, torch.Tensor):
        raise _unusable(batch)
    return _as_float(inputs), labels


def _as_float(inputs: torch.Tensor) -> torch.Tensor:
    return inputs / 255 if inputs.dtype is torch.uint8 else inputs


def _own_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output["loss"] if "loss" in output else sum(output.values())
    return output[0] if isinstance(output, tuple) else output


def _unusable(batch: Any) -> ConfigError:
    found = (
        f"has the keys {list(batch)}"
        if isinstance(batch, Mapping)
        else f"is a {type(batch).__name__}"
    )
    return ConfigError(
        f"The model needs batches of (inputs, labels), or with keys such as 'image' and 'label', "
        f"and this one {found}. Reshape it with loader.collate_fn, or emulate the model with "
        "workload=data workload.step_time=SECONDS."
    )
