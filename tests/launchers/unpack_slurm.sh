#!/bin/sh
# Unpacks Debian 13's Slurm into the folder $1, beside whichever one is installed.
set -eu
root=$(realpath -m "$1")
rm -rf "$root"
mkdir -p "$root"
mmdebstrap --quiet --variant=extract --include=slurmctld,slurmd,slurm-client trixie "$root"
# It needs a newer C library than the machine may have, so its programs are pointed at their own.
libraries=$(echo "$root"/usr/lib/*-linux-gnu)
mkdir "$root/programs"
for name in slurmctld slurmd slurmstepd sbatch salloc srun squeue scancel sinfo scontrol; do
  program=$(find "$root/usr/bin" "$root/usr/sbin" -type f -name "$name" -o -name "$name-wlm")
  patchelf --set-interpreter "$(echo "$libraries"/ld-linux*)" --output "$root/programs/$name" \
    --force-rpath --set-rpath "$libraries/slurm-wlm:$libraries" "$program"
done
ln -s "$libraries/slurm-wlm" "$root/plugins"
