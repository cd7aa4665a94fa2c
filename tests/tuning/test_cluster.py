import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from mehpan_ray.errors import UserError
from mehpan_ray.tuning.backend import cluster

CHECKOUT = Path(__file__).parents[2]


def can_create_namespaces():
    has_tools = all(map(shutil.which, ("unshare", "ip", "ss", "/usr/sbin/sshd", "ssh", "rsync")))
    command = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "ip", "link", "add", "type", "veth"]
    return has_tools and subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster/aws.yaml"])
def test_cluster_file_matches_ray_schema_and_mounts_only_listed_paths(name):
    config = yaml.safe_load((CHECKOUT / name).read_text())
    validate_config(prepare_config(config))
    for source in config["file_mounts"].values():
        assert "run-make-cluster-first" in source or (source != "." and (CHECKOUT / source).exists())


def test_aws_example_overrides_permissive_defaults():
    config = prepare_config(yaml.safe_load((CHECKOUT / "cluster/aws.yaml").read_text()))
    nodes = {name: node_type["node_config"] for name, node_type in config["available_node_types"].items()}
    assert config["provider"]["cache_stopped_nodes"] is False
    assert [name for name, node in nodes.items() if "IamInstanceProfile" in node] == [config["head_node_type"]]
    for node in nodes.values():
        assert node["SecurityGroupIds"]
        assert all(disk["Ebs"]["DeleteOnTermination"] for disk in node["BlockDeviceMappings"])


def test_make_cluster_requires_the_addresses(tmp_path):
    (tmp_path / "cluster.yaml").write_text("{provider: {head_ip: HEAD_ADDRESS, worker_ips: []}, auth: {ssh_user: me}}")
    command = [sys.executable, CHECKOUT / "cluster/servers.py", "prepare"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert "fill in head_ip" in process.stderr


def test_connect_reports_a_stopped_head(monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv(cluster.HEAD_ADDRESS_VARIABLE, f"127.0.0.1:{closed_port.getsockname()[1]}")
        with (
            pytest.raises(UserError, match=r"No Ray head is listening .* Run `ray up` again"),
            cluster.connect_cluster(),
        ):
            pass


@pytest.mark.skipif(not can_create_namespaces(), reason="needs root, iproute2, OpenSSH and rsync")
def test_ray_up_starts_a_working_cluster_in_the_lab():
    process = subprocess.run(
        [sys.executable, CHECKOUT / "cluster/lab.py"], capture_output=True, text=True, timeout=1200
    )
    assert process.returncode == 0, process.stdout + process.stderr
