CLUSTER_PACKAGES = iproute2 munge openmpi-bin openssh-client openssh-server slurm-client \
	slurmctld slurmd

.PHONY: test-cluster
# The tests start daemons of their own, inside network namespaces. Without root they skip.
test-cluster: setup ## Test the launchers against real sshd, Slurm and MPI, as root
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && \
	    [ "$$(dpkg-query -W -f='$${db:Status-Status}\n' $(CLUSTER_PACKAGES) 2>&1 | sort -u)" != installed ]; \
	then \
	    apt-get update && DEBIAN_FRONTEND=noninteractive \
	        apt-get install --yes --no-install-recommends $(CLUSTER_PACKAGES); \
	fi
	$(PYTHON) -m pytest -m cluster
