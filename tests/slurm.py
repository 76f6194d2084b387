"""A real Slurm of one node on loopback, with 8 CPUs and 4 made-up GPUs, in a folder of its own."""

import os
import secrets
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
KillWait=10
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=8000 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=short Nodes=ALL MaxTime=10 State=UP
"""


def obstacle():
    """Why it cannot be started here, if so."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"Slurm is not installed: there is no {missing[0]}"
    if os.geteuid():
        return "Slurm's daemons need root"
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        return "Slurm listens at this machine's name, which does not stand for 127.0.0.1"
    return None


class Slurm(ExitStack):
    def start(self):
        # Short, since sockets go inside.
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))
        self.callback(shutil.rmtree, folder)
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        with socket.socket() as first, socket.socket() as second:
            ports = [s.bind(("127.0.0.1", 0)) or s.getsockname()[1] for s in (first, second)]
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONF.format(host=host, ports=ports, folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "cgroup.conf").write_text("IgnoreSystemd=yes\n")
        for number in range(4):  # Slurm insists on a device. This one is /dev/null.
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        (folder / "munge.key").write_bytes(secrets.token_bytes(64))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_until((folder / "munge.sock").exists)
        self._daemon("slurmctld", "-D")
        self._daemon("slurmd", "-D")
        wait_until(lambda: "idle" in self("sinfo", "--format=%T"), seconds=60)
        self.callback(self.clear)
        return self

    def _daemon(self, *words):
        with (self.folder / f"{words[0]}.log").open("w") as log:
            process = subprocess.Popen(
                words, env=os.environ | self.environment, cwd=self.folder, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.terminate)

    def __call__(self, *words, **options):
        environment = os.environ | self.environment | options.pop("env", {})
        return subprocess.check_output(list(map(str, words)), env=environment, text=True, **options)

    def jobs(self, state="PD,R,CG"):
        return self("squeue", "--noheader", "--format=%i", "--sort=i", f"--states={state}").split()

    def processes(self, job=None):
        """Those of its jobs, or of one."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                own = process.environ()
                is_wanted = "SLURM_JOB_ID" in own and job in (None, own["SLURM_JOB_ID"])
                if is_wanted and own.items() >= self.environment.items():
                    found += [process, *process.children(recursive=True)]
        return found

    def clear(self):
        if jobs := self.jobs():
            self("scancel", *jobs)
        wait_until(lambda: not self.jobs())
