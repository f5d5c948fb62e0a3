#!/bin/bash
# From the repository's root, with its environment active:
#   sbatch --nodes 2 --gpus-per-node 8 examples/slurm.sh model=qwen3_8b data.train=chats.jsonl
#SBATCH --job-name=headrace
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
# Where a node has several network interfaces, name the one that joins the nodes:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0

# Ranks end each other, after printing why. --wait is for a node on which they cannot.
srun --wait=180 --cpus-per-task="$SLURM_CPUS_ON_NODE" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${nodes[0]}:${PORT:-29400}" \
    launch.py "$@"
