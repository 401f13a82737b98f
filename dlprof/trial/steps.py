"""What the consumer does with a batch: emulated compute, or a real model."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from dlprof import targets
from dlprof.errors import ConfigError
from dlprof.pacing import Pacer
from dlprof.probes.sources import layers
from dlprof.probes.structure import members
from dlprof.trial.build import Trial
from dlprof.trial.devices import Device, Step

INPUT_KEYS = ("image", "images", "img", "pixel_values", "input", "inputs", "x", "data")
TARGET_KEYS = ("label", "labels", "target", "targets", "y")
IMAGENET_CLASSES = 1000


def pause(device: Device, seconds: float) -> Step | None:
    """A step that leaves the cores free, as one on an accelerator does."""
    pacer = Pacer()

    def step(_batch: Any) -> None:
        device.synchronize()  # compute cannot start before its batch is there
        pacer.sleep_until(time.perf_counter() + seconds, seconds)

    return step if seconds else None


class ModelStep:
    """Forward, loss, backward and update, for real."""

    def __init__(self, trial: Trial, dataset: Any) -> None:
        trial.session.announce("building the model")
        trial.seed()
        config = dict(trial.config["model"])
        loss, optimizer = config.pop("loss"), config.pop("optimizer")
        if config.get("num_classes") == "auto":
            classes = (len(getattr(layer, "classes", ())) for layer in layers(dataset))
            config["num_classes"] = max(IMAGENET_CLASSES, *classes)
        self._model = targets.create(config).to(trial.device.torch).train()
        self._loss = targets.function(loss)
        self._optimizer = targets.factory(optimizer)(self._model.parameters())

    def evaluating(self) -> Step:
        self._model.eval()

        def forward(batch: Any) -> None:
            with torch.inference_mode():
                self._model(_inputs_and_labels(batch)[0])

        return forward

    def __call__(self, batch: Any) -> None:
        inputs, labels = _inputs_and_labels(batch)
        assert self._loss is not None
        self._optimizer.zero_grad(set_to_none=True)
        self._loss(self._model(inputs), labels).backward()
        self._optimizer.step()


def _inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    fields = dict(members(batch) or ())
    if isinstance(batch, list | tuple) and len(batch) >= 2:
        inputs, labels = batch[:2]
    else:
        inputs = next((fields[key] for key in INPUT_KEYS if key in fields), None)
        labels = next((fields[key] for key in TARGET_KEYS if key in fields), None)
    if inputs is None or labels is None:
        found = f"keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ConfigError(
            f"The model needs batches of (inputs, labels), or with keys such as 'image' and "
            f"'label', and this one has {found}. Reshape it with loader.collate_fn, or emulate "
            "the model with workload=data workload.step_time=SECONDS."
        )
    if isinstance(inputs, torch.Tensor) and inputs.dtype is torch.uint8:
        inputs = inputs / 255
    return inputs, labels
