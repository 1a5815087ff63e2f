"""A small lab made of network namespaces: the notebook's host, and two more with real daemons."""

import ctypes
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.leaks import assert_all_end, descendants, wait_until

NOTEBOOK = "10.77.0.1"
HOSTS = {"alpha": "10.77.0.2", "beta": "10.77.0.3"}
_CLONE_NEWNET = 0x40000000

# Each host has its own name, /run and monotonic clock, and cannot see the notebook's folder.
_HOST = """
hostname "$1" && mount -t tmpfs none /run && mkdir /run/sshd && mount --bind "$2/hosts" /etc/hosts
mount -t tmpfs none "$2/notebook" && shift 2 && exec "$@"
"""


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **settings)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.cleanup = ExitStack()
        self.daemons = []

    def namespace(self, host):
        return f"nbdist-{os.getpid()}-{host}"

    def ip(self, host, words):
        run("ip", "-n", self.namespace(host), *words.split())

    def build(self):
        for host in ("notebook", *HOSTS):
            run("ip", "netns", "add", self.namespace(host))
            self.cleanup.callback(self._remove, host)
            self.ip(host, "link set lo up")
            (self.folder / host).mkdir()
        # The first interface leads nowhere, as a management or container network would.
        for bridge, address in (("decoy", "10.78.0.1"), ("switch", NOTEBOOK)):
            self.ip("notebook", f"link add {bridge} type bridge")
            self.ip("notebook", f"address add {address}/24 dev {bridge}")
            self.ip("notebook", f"link set {bridge} up")
        self.ip("notebook", "link add plug type veth peer name socket")
        self.ip("notebook", "link set plug master decoy up")
        self.ip("notebook", "link set socket up")
        for host, address in HOSTS.items():
            peer = f"peer name wire netns {self.namespace(host)}"
            self.ip("notebook", f"link add {host} type veth {peer}")
            self.ip("notebook", f"link set {host} master switch up")
            self.ip(host, f"address add {address}/24 dev wire")
            self.ip(host, "link set wire up")
        names = {"localhost": "127.0.0.1", socket.gethostname(): NOTEBOOK, **HOSTS}
        (self.folder / "hosts").write_text("".join(f"{a} {n}\n" for n, a in names.items()))

    @contextmanager
    def entered(self):
        """This thread, and the threads and processes that it starts, are the notebook's host."""

        def join(file):
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0

        inside = f"/run/netns/{self.namespace('notebook')}"
        with open("/proc/thread-self/ns/net") as home, open(inside) as lab:
            join(lab)
            try:
                yield
            finally:
                join(home)

    def on(self, host):
        """The words that run a command on a host."""
        prefix = ["ip", "netns", "exec", self.namespace(host)]
        if host in HOSTS:
            clock = ["--time", f"--monotonic={1000 * (1 + list(HOSTS).index(host))}"]
            prefix += ["unshare", "--uts", *clock, "sh", "-ec", _HOST, "sh", host, self.folder]
        return prefix

    def daemon(self, host, *command, env=None):
        with (self.folder / "daemons.log").open("ab") as log:
            process = subprocess.Popen(
                [*self.on(host), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
            )
        self.daemons.append(process)
        self.cleanup.callback(_end, process)

    @contextmanager
    def for_a_while(self):
        """The daemons that are started in here end with it."""
        lasting = self.cleanup, self.daemons
        self.cleanup, self.daemons = ExitStack(), list(self.daemons)
        try:
            with self.cleanup:
                yield
        finally:
            self.cleanup, self.daemons = lasting

    def await_daemons(self, condition):
        def ready():
            log = self.folder / "daemons.log"
            assert all(daemon.poll() is None for daemon in self.daemons), log.read_text()
            return condition()

        wait_until(ready, 60, f"the daemons that log to {self.folder}")

    def start_sshd(self):
        """Gives an ssh configuration file, without which the hosts' names mean nothing."""
        folder = self.folder
        for key in ("host_key", "user_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text(f"lab {(folder / 'host_key.pub').read_text()}")
        config = folder / "ssh config"
        config.write_text(
            "".join(f"Host {host}\n HostName {address}\n" for host, address in HOSTS.items())
            + f"Host *\n Port 2222\n HostKeyAlias lab\n IdentityFile {folder}/user_key\n"
            + f" UserKnownHostsFile {folder}/known_hosts\n IdentityAgent none\n RequestTTY force\n"
            + " ExitOnForwardFailure yes\n RemoteForward 2222 localhost:9\n"  # sshd has that port.
        )
        for host in HOSTS:
            settings = folder / f"{host}.conf"
            settings.write_text(
                f"Port 2222\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
                f"StrictModes no\nPidFile none\nPermitRootLogin yes\nSetEnv TMPDIR={folder / host}"
                + " NCCL_SOCKET_IFNAME=theirs" * (host == "beta")
                + "\nDisableForwarding yes" * (host == "alpha")
            )
            self.daemon(host, "/usr/sbin/sshd", "-D", "-e", "-f", settings)
            self.await_daemons(lambda host=host: _answers(HOSTS[host], 2222))
        return config

    def start_slurm(self, unpacked=None):
        """Gives the variables that Slurm's commands need. The GPUs are files that Slurm counts."""
        folder = self.folder / ("slurm-new" if unpacked else "slurm")
        programs = unpacked / "programs" if unpacked else Path("/usr/sbin")
        (folder / "state").mkdir(parents=True)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        (folder / "gres.conf").write_text(
            "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"
            "Name=scratch Count=20 Flags=CountOnly\n"
        )
        (folder / "cgroup.conf").write_text(  # Unused, but looked for.
            f"CgroupPlugin={'disabled' if unpacked else 'cgroup/v1'}\n"
        )
        nodes = "".join(
            f"NodeName={host} NodeAddr={address} CPUs=4 Gres=gpu:2,scratch:20\n"
            for host, address in HOSTS.items()
        )
        (folder / "slurm.conf").write_text(
            f"""ClusterName=lab
SlurmctldHost={socket.gethostname().partition(".")[0]}({NOTEBOOK})
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu,scratch
ReturnToService=2
{nodes}PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
{f"PluginDir={unpacked}/plugins" if unpacked else ""}
"""
        )
        env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{programs}:{os.environ['PATH']}"}
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        self.daemon("notebook", "/usr/sbin/munged", "--foreground", "--force", *options)
        self.await_daemons((folder / "munge").exists)
        self.daemon("notebook", programs / "slurmctld", "-D", "-c", env=env)
        self.await_daemons(lambda: _answers(NOTEBOOK, 6817))
        for host in HOSTS:
            self.daemon(
                host, programs / "slurmd", "-DN", host, "-d", programs / "slurmstepd", env=env
            )
        states = ("sinfo", "--noheader", "--format=%T")
        self.await_daemons(lambda: run(*states, env=os.environ | env).split() == ["idle"])
        return env

    @contextmanager
    def cut(self, host):
        """Packets vanish at the switch, so neither side's kernel is told."""
        self.ip("notebook", f"link set {host} nomaster")
        try:
            yield
        finally:
            self.ip("notebook", f"link set {host} master switch")

    @contextmanager
    def ruled(self, host, *rules):
        """These of `ip rule`'s come before a host's routes, in this order."""
        with ExitStack() as undo:
            for rule in reversed(rules):
                self.ip(host, f"rule add {rule}")
                undo.callback(self.ip, host, f"rule delete {rule}")
            yield

    def behind_nat(self, host):
        """The notebook reaches that host's sshd, and the host's own calls get no answer."""
        to = f"to {HOSTS[host]}"
        return self.ruled("notebook", f"{to} ipproto tcp dport 2222 lookup main", f"{to} blackhole")

    def processes(self, host):
        """All that run there but the daemons."""
        pids = set(map(int, run("ip", "netns", "pids", self.namespace(host)).split()))
        found = []
        for pid in pids - {daemon.pid for daemon in self.daemons}:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def assert_tidy(self, seconds=10):
        for host in HOSTS:
            assert_all_end(self.processes(host), seconds)
        # The agent beside a killed notebook is on neither host, and may still be tidying up.
        wait_until(lambda: not list(self.folder.glob("*/nbdist-*")), 5, "the agents' folders to go")

    def _remove(self, host):
        try:
            if host in HOSTS:
                assert_all_end(self.processes(host), 15)
        finally:
            run("ip", "netns", "delete", self.namespace(host))


def _answers(address, port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((address, port)) == 0


def _end(daemon):
    children = descendants(daemon.pid) if daemon.poll() is None else []
    daemon.send_signal(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(10)
    daemon.kill()
    daemon.wait()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
