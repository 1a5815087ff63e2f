CLUSTER_PACKAGES = debian-archive-keyring iproute2 mmdebstrap munge openmpi-bin openssh-client \
	openssh-server patchelf slurm-client slurmctld slurmd

.PHONY: setup-launchers
# The tests start daemons of their own, inside network namespaces. Without root they skip.
setup-launchers: setup
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	    if [ "$$(dpkg-query -W -f='$${db:Status-Status}\n' $(CLUSTER_PACKAGES) 2>&1 | sort -u)" != installed ]; \
	    then \
	        apt-get update && DEBIAN_FRONTEND=noninteractive \
	            apt-get install --yes --no-install-recommends $(CLUSTER_PACKAGES) || exit; \
	    fi; \
	    test -e build/slurm/plugins || tests/launchers/unpack_slurm.sh build/slurm; \
	fi
