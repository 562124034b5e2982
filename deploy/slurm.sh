#!/usr/bin/env bash
# sbatch deploy/slurm.sh python deploy/rank.py /data/image.zarr/0
# sbatch deploy/slurm.sh python deploy/rank.py s3://bucket/image.zarr/0 "/local/$USER/damacy"
#
# Runs the command once for each GPU. A job on several nodes needs etcd: unless NIXL_ETCD_ENDPOINTS
# names the site's, one runs on the first node for as long as the job does. Whoever can reach it can
# use it: LISTEN_ADDRESS, an IP address of that node, keeps it to one network.
#SBATCH --job-name=damacy
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
set -euo pipefail

if [[ -z ${NIXL_ETCD_ENDPOINTS:-} && $SLURM_JOB_NUM_NODES -gt 1 ]]; then
  type -P etcd >/dev/null || { echo "Put etcd on PATH, or set NIXL_ETCD_ENDPOINTS." >&2 && exit 1; }
  # The port follows the job, since jobs may share a node.
  port=$((20000 + SLURM_JOB_ID % 5000 * 2))
  address=${LISTEN_ADDRESS:-0.0.0.0}
  [[ $address == *:* && $address != \[* ]] && address=[$address] # IPv6
  case $address in
    0.0.0.0 | '[::]') host=$SLURMD_NODENAME ;; # it listens on all of the node's addresses
    *) host=$address ;;
  esac
  export NIXL_ETCD_ENDPOINTS=http://$host:$port
  folder=$(mktemp -d)
  etcd --data-dir "$folder/data" --listen-client-urls "http://$address:$port" \
    --advertise-client-urls "$NIXL_ETCD_ENDPOINTS" --listen-peer-urls "http://127.0.0.1:$((port + 1))" \
    --logger zap --log-level error &
  etcd=$!
  trap 'kill "$etcd" && wait "$etcd" || true; rm -rf "$folder"' EXIT
fi

# Each rank takes its number from SLURM_PROCID, and its GPU from SLURM_LOCALID. The job's
# memory on a node must cover the host_cache_bytes of all its ranks.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
