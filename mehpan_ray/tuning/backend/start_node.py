"""`ray start ARGUMENTS` for cluster/node.sh: the object store stays in memory, and no Ray Client server starts."""

import sys

from mehpan_ray.tuning.backend.cluster import SHARED_MEMORY_DIRECTORY, get_object_store_bytes
from mehpan_ray.tuning.backend.ray_internals import run_cli_without_client_server

if __name__ == "__main__":
    run_cli_without_client_server(
        [
            "start",
            "--disable-usage-stats",
            f"--object-store-memory={get_object_store_bytes()}",
            f"--plasma-directory={SHARED_MEMORY_DIRECTORY}",
            f"--object-spilling-directory={SHARED_MEMORY_DIRECTORY}",
            *sys.argv[1:],
        ]
    )
