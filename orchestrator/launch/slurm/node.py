"""What a Slurm job runs: one Ray node, until Slurm ends it or the driver has gone."""

import os
import signal
import sys
import threading

_HEAD_POLL_SECONDS = 2


def main(code_root: str, head: str, cpus: str, gpus: str, output_dir: str) -> None:
    # Ray's workers import from here, which may be a checkout that is not installed.
    os.chdir(code_root)
    sys.path.append(code_root)
    from orchestrator.launch.resources import Machine
    from orchestrator.launch.session import connect, worker_node
    from orchestrator.store.locks import mark_if_mounted
    from orchestrator.store.lookup import Store

    with connect(head) as connection:
        host = connection.getsockname()[0]
    store = Store.at(output_dir)
    store.require_writable()
    mark_if_mounted(store.path)
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    size = Machine(int(cpus), int(gpus))
    with worker_node(head, host, size, os.environ["SLURM_JOB_ID"], lambda _: over.set()):
        while not over.wait(_HEAD_POLL_SECONDS):
            try:
                connect(head).close()
            except ConnectionRefusedError:
                break
            except OSError:  # If the silence lasts for a minute, Ray ends the node.
                continue


if __name__ == "__main__":
    main(*sys.argv[1:])
