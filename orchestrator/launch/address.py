"""Which cluster the user means, if any."""

import os
import re

from orchestrator.config.trial import ClusterConfig
from orchestrator.errors import BadInput

_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):\d{1,5}", re.ASCII)


def chosen_address(cluster: ClusterConfig) -> str | None:
    """HOST:PORT or `auto`. None stands for a Ray of the command's own."""
    inherited = os.environ.get("RAY_ADDRESS")
    from_config = cluster.address and not (cluster.address == "auto" and inherited)
    key, address = (
        ("cluster.address", cluster.address) if from_config else ("RAY_ADDRESS", inherited)
    )
    if not address or address == "local":
        return None
    if address == "auto" or _HOST_AND_PORT.fullmatch(address):
        return address
    # The address is not repeated, since one of another form may hold the token.
    fault = "it is not HOST:PORT, auto or local."
    if address.startswith(("ray://", "http://", "https://")):
        fault = (
            f"{address.partition(':')[0]}:// is not supported, because the command has to run on "
            "a node of the cluster. Run it there, or send it there with `ray job submit`."
        )
    raise BadInput(
        f"{key}: {fault} Give the address that `ray start --head` printed, such as 10.0.0.5:6379, "
        "or cluster.address=local to use no cluster."
    )
