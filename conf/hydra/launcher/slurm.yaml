# A Slurm job for each job of a sweep (pip install hydra-submitit-launcher).
defaults:
  - submitit_slurm

timeout_min: 30
cpus_per_task: 8
mem_gb: 32
additional_parameters:
  exclusive: true  # jobs that share a machine measure each other
