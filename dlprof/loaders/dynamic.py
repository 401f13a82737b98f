"""`loader=dynamic`: multi-view batches of varying view count and resolution."""

from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np

from dlprof.config.options import Callback, Count, Positive, Rule, Seconds, ViewRange
from dlprof.errors import ConfigError
from dlprof.loaders.torch_loader import worker_loader
from dlprof.loaders.views import DynamicBatches, describe_views

# Without gradients, a device holds about twice the images.
TEST_BATCH_FACTOR = 2

Resolutions = Annotated[Any, Rule("a list", lambda v: isinstance(v, list) and bool(v))]


def dynamic_loader(
    dataset: Any,
    max_images: Positive,
    views: ViewRange | None = None,
    resolutions: Resolutions | None = None,
    batch_size: Positive | None = None,
    for_testing: bool = False,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: Count = 0,
    num_workers: Count = 0,
    prefetch_factor: Positive | None = None,
    persistent_workers: bool = False,
    pin_memory: bool = False,
    in_order: bool = True,
    timeout: Seconds = 0,
    collate_fn: Callback = None,
    worker_init_fn: Callback = None,
) -> Iterable[Any]:
    from dlprof.loaders.sampling import place
    from dlprof.probes.sources import hook

    views = views or hook(dataset, "views")
    resolutions = resolutions or hook(dataset, "resolutions")
    if not views or not resolutions:
        raise ConfigError(
            "loader=dynamic needs a dataset that is indexed by (sample, resolution, views). Use "
            "dataset=multiview, or for your own give loader.views and loader.resolutions."
        )
    fewest, most = int(np.min(views)), int(np.max(views))
    if for_testing and batch_size is None:
        batch_size = TEST_BATCH_FACTOR * max(1, max_images // most)
    batches = DynamicBatches(
        len(dataset),
        resolutions,
        (fewest, most),
        max_images,
        batch_size,
        shuffle,
        drop_last,
        seed,
        *place(),
    )
    loader = worker_loader(
        dataset,
        collate_fn,
        worker_init_fn,
        batch_sampler=batches,
        num_workers=num_workers,
        prefetch_factor=prefetch_factor,
        persistent_workers=persistent_workers,
        timeout=timeout,
        pin_memory=pin_memory,
        in_order=in_order,
    )
    loader.dlprof_describe_batch = describe_views
    loader.dlprof_settings = {"batch_size": batch_size, "max_images": max_images}
    return loader  # type: ignore[no-any-return]
