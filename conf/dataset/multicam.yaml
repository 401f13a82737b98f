# Snippets of synchronised video from several cameras, in the TACO layout.
_target_: dlprof.datasets.multicam.Multicam
_batch_size_: 1
root: null          # a folder or a URL; null: sample data, generated once
index: null         # null: the CSV file in the root
resolution: 376x512
past_frames: 3
future_frames: 1
stride: 4           # frames from the start of one snippet to the next
context_views: 4
target_views: 2
view_sampler: null  # a dotted path or _target_; null: at random
masks: false
decoder: auto       # decord where it is installed, else pyav; torchcodec; or a dotted path
decoder_threads: 1  # 0: all cores
resize: after       # decoder: while converting colours; after: as uint8; after_float
reader_cache: 0     # open videos kept by each worker
seed: ${seed}
