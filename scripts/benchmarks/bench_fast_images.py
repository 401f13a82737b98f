"""One sample of `dataset.pipeline=fast` against `standard`, on one thread. A reduced decode
still has to entropy-decode every byte, at about 7 ms a MiB."""

import time
from statistics import median

import torch
from hydra import compose, initialize_config_dir
from PIL import Image

from dlprof import units
from dlprof.cli.app import CONF
from dlprof.cli.plan import resolved
from dlprof.config import targets
from dlprof.datasets.sample_data import synthetic_photo

from harness import finish, folder, verdict

# Size, JPEG quality, images and target. A large file's time is bound by its bytes, whose entropy
# coding no reduced-size decode can skip, so 12 megapixels are tried from camera to web quality.
CASES = [((500, 375), 92, 64, 2), *(((4000, 3000), quality, 4, 8) for quality in (92, 75, 40))]


def pipeline(root, name):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose("config", [f"dataset.root={root}", f"dataset.pipeline={name}"])
    return targets.create(resolved(config)["dataset"])


def seconds_per_sample(dataset):
    began = time.perf_counter()
    for index in range(len(dataset)):
        dataset[index]
    return (time.perf_counter() - began) / len(dataset)


def levels_apart(standard, fast):
    """In 8-bit levels, with the normalisation undone."""
    std = torch.tensor(standard.transforms[-1].std).view(3, 1, 1)
    pairs = ((standard[n][0], fast.dlprof_on_device(fast[n])[0]) for n in range(len(standard)))
    return torch.stack([(a - b).abs() * std * 255 for a, b in pairs]).flatten()


if __name__ == "__main__":
    torch.set_num_threads(1)  # as in a worker
    for (width, height), quality, count, target in CASES:
        (root := folder()).mkdir()
        for seed in range(count):
            Image.fromarray(synthetic_photo(width, height, seed)).save(
                root / f"{seed}.jpg", quality=quality
            )
        standard, fast = pipeline(root, "standard"), pipeline(root, "fast")
        rounds = [(seconds_per_sample(standard), seconds_per_sample(fast)) for _ in range(15)]
        speedup, apart = (
            median(slow / quick for slow, quick in rounds),
            levels_apart(standard, fast),
        )
        slow, quick = (units.seconds(median(times)) for times in zip(*rounds, strict=True))
        verdict(
            speedup >= target,
            f"{width}x{height}, {units.size((root / '0.jpg').stat().st_size)}: {speedup:.2f}x ({slow} to {quick}); pixels differ by "
            f"{apart.mean():.1f} of 255 on average, {apart.quantile(0.99):.0f} at p99",
            f"{target}x",
        )
    finish()
