#!/bin/bash
# dlprof on several nodes at once:  sbatch scripts/cluster/multi_node.sbatch dataset.root=DIR
# Options before the script's name replace those below. Results are written on the first node.
#SBATCH --job-name=dlprof
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun --cpus-per-task="$SLURM_CPUS_ON_NODE" bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_NNODES" \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --master-addr="${MASTER_ADDR:-$first_node}" \
    --master-port="${MASTER_PORT:-29500}" \
    -m dlprof -- "$@"
