app_name: dlprof
header: ""
footer: ""
template: |
  dlprof finds out whether your PyTorch training waits for data, and makes it faster.
  Start with: dlprof watch train.py

  Usage: dlprof watch train.py ARGS...   observe a real training run, unchanged
         dlprof fix train.py ARGS...     find changes that speed it up, with proof
         dlprof apply FIXES train.py ... train with those, without the profiler
         dlprof [-m] [KEY=VALUE ...]     measure a loader; -m sweeps over comma lists
         dlprof live DIR                 follow a watched run from another shell
         dlprof attach PID               sample a job that is already running
         dlprof cache [clear]            list or remove the samples that fixes have cached
         dlprof prove "CMD A" "CMD B"    is B faster, and is its data the same?
         dlprof rerun DIR [KEY=VALUE...] measure a stored or watched run again
         dlprof report DIR               show a stored run or sweep again
         dlprof compare DIR_A DIR_B      did it get faster, beyond noise?

  Examples:
    dlprof                                        sample data, default loader
    dlprof dataset.root=DIR                       your image folder
    dlprof -m loader.num_workers=0,1,2,4 mp_context=fork,spawn
    dlprof workload.step_time=0.05                would a 50 ms step wait for data?
    dlprof workload=tune                          find and confirm the best settings
    dlprof workload=train measure.epochs=2        feed a real ResNet-18
    dlprof workload=ladder ranks=2                which part loses the throughput?
    dlprof experiment=video_profile               multi-camera video from every side
    dlprof workload=tensor_load workload.dir=DIR  how fast do checkpoints load from DIR?
    dlprof dataset=custom dataset._target_=my.Data +dataset.split=train

  A single run prints one screen; --full prints every table.
  Results go to outputs/<date>/<time>-<id>/, or to hydra.run.dir (hydra.sweep.dir).
  Exit status: 0 all runs ok, 1 a run failed, 2 wrong call or config, 130 interrupted.

  Groups (choose with GROUP=OPTION; add your own with --config-dir DIR):

  $APP_CONFIG_GROUPS
  Config (change with KEY=VALUE; add a key with +KEY=VALUE):

  $CONFIG
  --cfg job prints just the config, and --hydra-help lists Hydra's own flags.
