"""timm's dataset, transforms and loader."""

from timm.data import create_dataset, create_loader

from common import Clock, arguments

args = arguments(workers=1, batch_size=32)
loader_train = create_loader(
    create_dataset("", root=args.data),
    input_size=224,
    batch_size=args.batch_size,
    is_training=True,
    color_jitter=None,
    interpolation="bicubic",
    num_workers=args.workers,
    use_prefetcher=False,
    persistent_workers=False,
)
clock = Clock(args)
for _ in range(90):
    for _images, _labels in loader_train:
        clock.step()
