"""How a config says that its dataset and its loader's settings are a training script's."""

from dlprof.config.options import Config

TARGET = "dlprof.datasets.script.dataset"
# The value of a loader key that is to be the script's own.
FROM_SCRIPT = "script"


def is_from_script(dataset: Config) -> bool:
    return dataset.get("_target_") == TARGET
