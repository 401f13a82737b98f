"""The names that a release's manual, configs and stored runs show. Users' programs hold them."""

import lzma
import re

import pytest
from hydra.utils import get_object

from dlprof.cli.app import CONF

from support import STORED

RELEASED = {
    "": "Adapter ConfigError DataError Monitor Profile ProfileError Tables apply load "
    "load_tensors monitor profile register_adapter stage",
    ".cli.app": "CheckJobs",
    ".datasets.coco": "Coco",
    ".datasets.detection": "DetectionMapper",
    ".datasets.image_folder": "ImageFolder",
    ".datasets.mixing": "Concat Repeat SamplesPerEpoch",
    ".datasets.multicam": "Multicam",
    ".datasets.multiview": "Multiview",
    ".datasets.script": "dataset",
    ".datasets.synthetic": "Synthetic",
    ".datasets.transforms": "CenterCrop Resize",
    ".datasets.video_folder": "VideoFolder",
    ".device": "DeviceChoice",
    ".loaders.dynamic": "dynamic_loader",
    ".loaders.spdl_loader": "SpdlLoader",
    ".loaders.torch_loader": "torch_loader",
    ".trial.tiny": "tiny",
    ".video.source": "Reader",
    ".workloads.data": "Data",
    ".workloads.ladder": "Ladder",
    ".workloads.model": "Eval Train",
    ".workloads.sample": "Overview Sample",
    ".workloads.tensor_load": "TensorLoad",
    ".workloads.tune": "Tune",
}
PATHS = [f"dlprof{module}.{name}" for module, names in RELEASED.items() for name in names.split()]


@pytest.mark.parametrize("path", PATHS)
def test_a_released_name_is_still_there(path):
    assert callable(get_object(path))


def test_every_target_of_a_config_or_a_stored_run_is_listed():
    texts = [file.read_text() for file in CONF.rglob("*.yaml")]
    texts += [lzma.decompress(file.read_bytes()).decode() for file in STORED.rglob("*.xz")]
    targets = set(re.findall(r'_target_"?: ?"?(dlprof[\w.]+)', "\n".join(texts)))
    assert len(targets) > 20
    assert targets <= set(PATHS)
