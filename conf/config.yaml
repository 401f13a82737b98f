defaults:
  - _self_
  - loader: torch
  - mp_context: default
  - device: auto
  - workload: data
  - model: resnet18
  - dataset: image_folder
  - experiment: null
  - override hydra/help: dlprof
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
ranks: 1           # processes that each iterate a loader; under torchrun, its world size
test_datasets: {}  # further datasets by name; each may have a batch_size
fixes: []          # such as [uint8_images,jpeg_rows], or the path of a fixes.yaml
writable: []       # folders and files that a borrowed script may really change
in_place: false    # true: it may change any, where its writes are otherwise thrown away

measure:
  precision: 0.03          # stop once the 95% interval's half-width is this share of the rate
  min_seconds: 3.0         # bounds on the steady-state window
  max_seconds: null        # null: 4, or up to 20 where batches are slow
  epochs: null             # null: measure until precise; N: run N real epochs
  max_batches: null        # cut each epoch at this many batches
  repeats: 1               # fresh processes per measurement
  stall_seconds: 60.0      # no progress for this long is a hang
  startup_seconds: null    # the same during start-up; null: ten times stall_seconds, at least 60
  cache: as_is             # as_is, warm or cold
  probes: true             # look inside the workers
  log_every: null          # batches between log lines; null: a line every five seconds
  samples_per_batch: null  # for batches that have no indices and whose shape misleads

what_if:           # predict for another machine; null: as measured
  cores: null
  ranks: null      # on that machine
  step_time: null

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${run_id:}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${run_id:}
  job:
    name: dlprof
  callbacks:
    check_jobs:
      _target_: dlprof.cli.app.CheckJobs
