# Posed RGB-D views of scenes, for loader=dynamic.
_target_: dlprof.datasets.multiview.Multiview
_batch_size_: 2
root: null                           # a folder or a URL; null: sample data, generated once
resolution: [518, 392x518, 294x518]  # a batch draws one of these
views: [2, 4]                        # and a view count from this range
seed: ${seed}
