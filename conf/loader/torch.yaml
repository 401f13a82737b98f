# torch.utils.data.DataLoader. Options that do not apply to a job are dropped for it.
_target_: dlprof.loaders.torch_loader.torch_loader
_recursive_: false
batch_size: ${oc.select:dataset._batch_size_,32}  # fewer for video
total_batch_size: null  # over all ranks, instead of batch_size
num_workers: 2
prefetch_factor: 2
persistent_workers: false
pin_memory: true      # dropped without a GPU
shuffle: true
seed: ${seed}         # of the shuffle that ranks share
drop_last: false
in_order: true
timeout: 0
sampler: null         # a dotted path or a _target_; it is given the dataset
batch_sampler: null   # the same; it is given the sampler if it asks for one
collate_fn: null      # a dotted path
worker_init_fn: null  # a dotted path
generator: null       # a _target_; null: seeded from `seed`
