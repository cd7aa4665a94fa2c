"""Ray's object store stays in memory when /dev/shm has Docker's default size."""

import subprocess
import sys

import pytest

SCRIPT = """
import os
from pathlib import Path
import numpy as np, ray
from mehpan_ray.errors import UserError
from mehpan_ray.tuning.backend import cluster

environment = dict(os.environ)
with cluster.connect_cluster(cores=1):  # so that the next cluster has to replace a cached token
    pass
with cluster.connect_cluster(cores=1):
    cluster.require_object_store_capacity(array := np.ones(30_000_000, np.uint8))
    stored = ray.get(ray.put(array))
    print(*(line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "plasma" in line))
    try:
        cluster.require_object_store_capacity({"events": np.ones(60_000_000, np.uint8)})
    except UserError as error:
        print(error)
assert os.environ == environment, os.environ.keys() ^ environment.keys()
"""
WITH_SMALL_SHM = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=64m tmpfs /dev/shm; "$@"', "sh"]


def test_object_store_fits_a_small_dev_shm_and_refuses_a_larger_cohort():
    if subprocess.run([*WITH_SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    output = subprocess.check_output([*WITH_SMALL_SHM, sys.executable, "-c", SCRIPT], text=True, timeout=120)
    mapped_files, refusal = output.splitlines()
    assert mapped_files
    assert all(name.startswith("/dev/shm/") for name in mapped_files.split())
    assert "needs 75 MB" in refusal
    assert "--shm-size" in refusal
