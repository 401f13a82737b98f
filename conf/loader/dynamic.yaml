# Multi-view batches whose view count and resolution vary, within a budget of images.
_target_: dlprof.loaders.dynamic.dynamic_loader
_recursive_: false
max_images: 12      # per device; a batch of V views has max_images // V samples
views: null         # null: the dataset's
resolutions: null   # null: the dataset's
batch_size: null    # a number fixes the batch size, with the first resolution and the most views
for_testing: false  # fixes it at twice max_images // views; set for each of test_datasets
shuffle: true
drop_last: false
seed: ${seed}
num_workers: 2
prefetch_factor: 2
persistent_workers: false
pin_memory: true
in_order: true
timeout: 0
collate_fn: null
worker_init_fn: null
