"""One node of a test cluster. It prints its address and id, and lives until its input ends.

`ray start` would do, but it refuses to keep a second node on loopback.
"""

import json
import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import wait_for_node
from ray._private.utils import write_ray_address

options = json.loads(sys.argv[1])
# The API server calls the cloud metadata address.
Node.start_api_server = lambda *_, **__: None
node = Node(
    RayParams(
        node_ip_address="127.0.0.1",
        object_store_memory=80 << 20,
        include_dashboard=False,
        no_monitor=True,
        **options,
    ),
    head="gcs_address" not in options,
    spawn_reaper=False,
)
wait_for_node(node.gcs_address, node.plasma_store_socket_name, timeout=200)
write_ray_address(node.gcs_address, options["temp_dir"])
print("\nready", node.gcs_address, node.node_id, flush=True)
sys.stdin.read()
os.killpg(0, signal.SIGKILL)
