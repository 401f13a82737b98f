# A clip from each video in a folder.
_target_: dlprof.datasets.video_folder.VideoFolder
_batch_size_: 4
root: null             # a folder or a URL; null: sample data, generated once
resolution: 224
frames: 8
sampling: consecutive  # or strided, uniform, random
stride: 4              # between frames, for strided
clips_per_video: null  # null: 1 (more for sample data)
decoder: auto       # decord where it is installed, else pyav; torchcodec; or a dotted path
decoder_threads: 1  # 0: all cores
resize: after       # decoder: while converting colours; after: as uint8; after_float
reader_cache: 0     # open videos kept by each worker
seed: ${seed}
