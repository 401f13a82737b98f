# COCO-format JSON and images, loaded as detection frameworks do.
_target_: dlprof.datasets.coco.Coco
_batch_size_: 4
root: null              # a folder or a URL; null: sample data, generated once
annotations: null       # null: the JSON file in the root or in its annotations/
images: null            # null: the root, its images/, or the folder named as the split
resolution: [640, 800]  # the short edge, or a range of them; also 376x512 or native
serialize: true         # false: a plain list, which forked workers copy as they read it
aspect_grouping: false
mapper:
  _target_: dlprof.datasets.detection.DetectionMapper
  resolution: ${..resolution}
  max_edge: 1333
  flip: true
