# Thread workers from SPDL (pip install spdl), for map-style datasets.
_target_: dlprof.loaders.spdl_loader.SpdlLoader
_recursive_: false
batch_size: ${oc.select:dataset._batch_size_,32}  # fewer for video
total_batch_size: null  # over all ranks, instead of batch_size
num_workers: 2
prefetch_factor: 2
pin_memory: true
shuffle: true
seed: ${seed}         # of the shuffle that ranks share
drop_last: false
in_order: true
sampler: null
batch_sampler: null
collate_fn: null
