"""Tests cluster.yaml on one Linux machine: a head and two workers in namespaces, with real sshd and no route out.

    sudo .venv/bin/python cluster/lab.py

Needs root, iproute2, util-linux, OpenSSH and rsync. Only the addresses and the user are changed in cluster.yaml. The
nodes use this environment's libraries instead of wheels. Each declares two cores and one GPU.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from contextlib import suppress
from pathlib import Path

from pyarrow.parquet import ParquetFile

CHECKOUT = Path(__file__).resolve().parents[1]
LAB = Path("/run/lab")
HOME = LAB / "home"  # each node, and the user's machine, mounts a separate directory here
CANARY = "must-not-cross-the-wire-readable"
NODES = {"head": "10.77.0.10", "worker1": "10.77.0.11", "worker2": "10.77.0.12"}
UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
SPLIT_COUNT = 4
SPACE = """
models: [c_mehpan_last, "mine.py:COUNT"]
trials: 6
parameters:
  embedding_size: 8
  max_epochs: 3
  dropout: {low: 0, high: 0.5}
  slope: {low: 0.01, high: 0.5}
  transform: [log, sqrt]
  delay_seconds: 2
"""
# Ray detects a node's address from the route to a public resolver. In the lab it uses the route to the head.
ADDRESS_OVERRIDE = f"""
import sys
if not any("/pip/" in argument or argument == "pip" for argument in sys.orig_argv):  # pip starts no Ray
    from ray._common import network_utils
    from ray._private import services
    detect_address = network_utils.node_ip_address_from_perspective
    def detect_lab_address(address=None):
        return detect_address(address or "{NODES["head"]}:6379")
    network_utils.node_ip_address_from_perspective = services.node_ip_address_from_perspective = detect_lab_address
"""
START_TIME = time.monotonic()


def run_shell(command, *, check=True):
    process = subprocess.run(["bash", "-ec", command], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if check and process.returncode:
        sys.exit(f"FAILED: {command}\n{process.stdout[-4000:]}\n{process.stderr[-4000:]}")
    return process.stdout + process.stderr


def check_condition(condition, description, actual=""):
    if not condition:
        sys.exit(f"FAILED: {description}\n{actual}")
    print(f"ok at {time.monotonic() - START_TIME:.0f} s: {description}", flush=True)


def create_virtualenv(directory):
    run_shell(f"{sys.executable} -m venv --without-pip {directory}")
    site = next(directory.glob("lib/*/site-packages"))
    (site / "lab_address.py").write_text(ADDRESS_OVERRIDE)
    (site / "lab.pth").write_text(f"{LAB}/site\nimport lab_address\n")
    (directory / "bin/ray").write_text('#!/bin/sh\nexec "${0%/*}/python" -m ray.scripts.scripts "$@"\n')
    (directory / "bin/ray").chmod(0o755)


def set_up_user_machine():
    run_shell(f"""
        mount -t tmpfs -o mode=755 tmpfs /run; mkdir -p /run/sshd {HOME}/.ssh {LAB}/site {LAB}/checkout
        mount --bind -o ro {sysconfig.get_path("purelib")} {LAB}/site
        cd {CHECKOUT}
        cp -r mehpan_ray pyproject.toml constraints.txt README.md .python-version {LAB}/checkout
        rsync -r --exclude 'run-make-cluster-first' cluster cluster.yaml {LAB}/checkout
        echo lab:*:0:0::{HOME}:/bin/bash | cat - /etc/passwd > {LAB}/passwd; mount --bind {LAB}/passwd /etc/passwd
        echo 'passwd: files\ngroup: files\nhosts: files' > {LAB}/nss; mount --bind {LAB}/nss /etc/nsswitch.conf
        ip link set lo up; ip link add lab type bridge; ip address add 10.77.0.1/24 dev lab; ip link set lab up
        ssh-keygen -q -t ed25519 -N '' -f {HOME}/.ssh/id_ed25519
        for key in host_key other_host_key; do ssh-keygen -q -t ed25519 -N '' -f {LAB}/$key; done
        echo "10.77.0.* $(cat {LAB}/host_key.pub)" > {HOME}/.ssh/known_hosts
    """)
    create_virtualenv(HOME / "venv")
    config_path = LAB / "checkout/cluster.yaml"
    config_text = config_path.read_text().replace("USER_NAME", "lab")
    for placeholder, address in zip(
        ("HEAD_ADDRESS", "WORKER_ADDRESS_1", "WORKER_ADDRESS_2"), NODES.values(), strict=True
    ):
        config_text = config_text.replace(placeholder, address)
    config_path.write_text(config_text)
    (config_path.parent / "patients.csv").write_text("stays on the user's machine")
    os.chdir(config_path.parent)


def set_host_key(name, key_name):
    """sshd reads its host key again for each connection."""
    shutil.copy(LAB / key_name, LAB / f"{name}.key")


def start_node(name, address):
    """Return the id of a process in the node's network namespace."""
    home = LAB / name
    create_virtualenv(home / "mehpan-ray/venv")
    (home / ".ssh").mkdir(mode=0o700)
    shutil.copy(HOME / ".ssh/id_ed25519.pub", home / ".ssh/authorized_keys")
    resources = json.dumps({"CPU": 2, "GPU": 1})
    (home / ".bashrc").write_text(
        f"export PATH=~/mehpan-ray/venv/bin:$PATH PIP_NO_INDEX=1 RAY_OVERRIDE_RESOURCES='{resources}'\n"
        "export RAY_worker_niceness=0\n"  # by default any other process of this machine starves the workers
    )
    boot_script = f"""
        hostname {name}; mount --bind {home} {HOME}; mount -t tmpfs tmpfs /tmp; mount -t tmpfs tmpfs /dev/shm
        echo; read
        ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
        exec /usr/sbin/sshd -D -f /dev/null -h {LAB}/{name}.key -o PidFile=none -o PasswordAuthentication=no \\
            -o AllowTcpForwarding=no
    """
    set_host_key(name, "host_key")
    node = subprocess.Popen(
        [*UNSHARE, "bash", "-ec", boot_script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    )
    node.stdout.readline()
    run_shell(f"ip link add {name} type veth peer name eth0 netns {node.pid}; ip link set {name} master lab up")
    node.stdin.write(b"\n")
    run_shell(f"for _ in $(seq 100); do ssh {address} true && exit; sleep 0.1; done; exit 1")
    return node.pid


def capture_traffic(action, interface):
    """Return the bytes that cross `interface`, a link of the lab, while `action` runs."""
    packets = []
    stop_event = threading.Event()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as link:
        link.bind((interface, 0))
        link.settimeout(0.2)

        def receive_packets():
            while not stop_event.is_set():
                with suppress(TimeoutError):
                    packets.append(link.recv(1 << 17))

        listener = threading.Thread(target=receive_packets, daemon=True)
        listener.start()
        action()
        stop_event.set()
        listener.join()
    return b"".join(packets)


def start_cluster_with_changed_host_keys():
    """The user's machine checks the head's key, and the head checks the workers'."""
    rejection = "Host key verification failed"
    set_host_key("head", "other_host_key")
    for command in (
        "AUTOSCALER_NODE_START_WAIT_S=1 script -qec 'ray up --yes cluster.yaml' /dev/null",
        # Even if the user's known_hosts accepts the new key.
        f'echo "10.77.0.* $(cat {LAB}/other_host_key.pub)" >> ~/.ssh/known_hosts; python cluster/servers.py prepare',
    ):
        output = run_shell(f"export WHEELS=no; {command}", check=False)
        has_received_files = any((LAB / "head" / name).exists() for name in (".ray/auth_token", "mehpan-ray/code"))
        check_condition(
            rejection in output and not has_received_files, "a head with a changed host key gets nothing", output
        )
    set_host_key("head", "host_key")

    set_host_key("worker2", "other_host_key")
    run_shell("ray up --yes cluster.yaml")
    search = f'grep -rqs "{rejection}" /tmp/mehpan-lab/ray/session_latest/logs'
    run_shell(f"ssh {NODES['head']} 'for _ in $(seq 120); do {search} && exit; sleep 0.5; done; exit 1'")
    check_condition(not (LAB / "worker2/.ray/auth_token").exists(), "a worker with a changed host key gets no token")
    set_host_key("worker2", "host_key")


def check_sweep():
    # Copy Numba's cache, or each node would compile the kernels on this machine's cores.
    for name in NODES:
        site = next((LAB / name).glob("mehpan-ray/venv/lib/*/site-packages"))
        run_shell(f"rsync -rm --include '*/' --include '*.nb?' --exclude '*' mehpan_ray {site}")
    study_directory = LAB / "head/study"
    study_directory.mkdir()
    (study_directory / "space.yaml").write_text(SPACE)
    (study_directory / "notes.txt").write_text(CANARY)
    shutil.copy("cluster/lab_plugin.py", study_directory / "mine.py")
    options = f"--space study/space.yaml --data simulated:600 --splits {SPLIT_COUNT} --out run"
    output = run_shell(f"ray exec cluster.yaml 'python -m mehpan_ray.sweep {options}'")

    check_condition("3 nodes, 6 cores, 3 GPUs" in output, "the sweep waited for the three nodes", output)
    run_shell(f"ray rsync-down cluster.yaml '~/run/' {HOME}/run/")
    records = [json.loads(path.read_text()) for path in (HOME / "run/private/records").glob("*.json")]
    devices = {(record["node"], record["device"]) for record in records}
    check_condition(devices == {(node, "cpu") for node in NODES}, "jobs ran on the cores of 3 nodes", devices)
    check_condition("PyTorch cannot use GPU" in output, "the sweep reported the declared GPUs as unusable", output)
    causes = {record["cause"] for record in records}
    check_condition(causes == {""}, "no job failed", causes)
    # pandas imports its reader lazily, and the lab's /tmp may now hide this environment.
    split_counts = ParquetFile(HOME / "run/summary.parquet").read()["splits"].to_pylist()
    check_condition(split_counts == [SPLIT_COUNT] * 2, "every split of both models came back", split_counts)
    check_condition(not list(LAB.glob("worker?/run")), "workers stored no results")

    plugin_nodes = {record["node"] for record in records if record["job"]["model"] == "diagnosis_count"}
    check_condition(plugin_nodes - {"head"}, "the plugin's model ran on a worker node", plugin_nodes)
    search = f"find ~ /tmp -name mine.py -o -name notes.txt; grep -rlsF -D skip {CANARY} ~ /tmp; true"
    copies = "".join(run_shell(f"ssh {NODES[name]} '{search}'") for name in ("worker1", "worker2"))
    check_condition(not copies, "no file of the plugin's directory was copied to a worker node", copies)


def check_copies_and_encryption():
    run_shell("ray rsync-up cluster.yaml cluster/lab_probe.py '~/lab_probe.py'")
    traffic = capture_traffic(lambda: run_shell(f"ray exec cluster.yaml 'python lab_probe.py {CANARY}'"), "worker1")
    copies = json.loads((LAB / "head/copies.json").read_text())  # by node and process
    processes = [process for locations in copies.values() for process in locations]
    check_condition(any("cuda" in process for process in processes), "a GPU's server ran jobs", copies)
    check_condition(
        len(processes) > len(copies) == len(NODES), "every node ran jobs, and one in several processes", copies
    )
    has_one_copy = [len(set(paths.values())) == 1 and "plasma" in min(paths.values()) for paths in copies.values()]
    check_condition(all(has_one_copy), "each node's processes map one copy of the cohort", copies)
    check_condition(
        len(traffic) > 500_000 and CANARY.encode() not in traffic,
        f"the cohort crossed the network encrypted ({len(traffic):,} bytes captured)",
    )


def run_lab():
    set_up_user_machine()
    namespace_pids = [os.getpid(), *(start_node(name, address) for name, address in NODES.items())]
    run_shell("mount -t tmpfs tmpfs /tmp")
    os.environ.clear()
    os.environ.update(
        HOME=str(HOME), PATH=f"{HOME}/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin", RAY_USAGE_STATS_ENABLED="0"
    )

    refusal = run_shell("ray up --yes cluster.yaml", check=False)
    check_condition("run-make-cluster-first" in refusal.splitlines()[-1], "ray up asks for make cluster first", refusal)
    print(run_shell("WHEELS=no python cluster/servers.py prepare"))
    start_cluster_with_changed_host_keys()
    check_sweep()
    check_condition(not list(LAB.glob("[hw]*/**/patients.csv")), "only code was uploaded")
    listening = run_shell(f"ssh {NODES['head']} ss -Hltn")
    check_condition(
        ":6379 " in listening and ":10001 " not in listening, "the head has no Ray Client server", listening
    )
    check_copies_and_encryption()

    run_shell("python cluster/servers.py stop")
    time.sleep(1)
    check_condition(not (LAB / "head/mehpan-ray/head.sh").exists(), "make cluster-stop unsets the head's address")
    leftovers = "".join(
        run_shell(f"ssh {address} 'ps -e -o stat=,comm=; ls /tmp/mehpan-lab'", check=False)
        for address in NODES.values()
    )
    check_condition("ray" not in leftovers, "make cluster-stop leaves no Ray process or log on any node", leftovers)
    counters = [Path(f"/proc/{pid}/net/snmp").read_text().splitlines()[:2] for pid in namespace_pids]
    no_route_counts = [
        dict(zip(names.split(), counts.split(), strict=True))["OutNoRoutes"] for names, counts in counters
    ]
    check_condition(set(no_route_counts) == {"0"}, "no packet was addressed outside the lab", no_route_counts)


if __name__ == "__main__":
    if os.getpid() != 1:
        os.execvp("unshare", [*UNSHARE, sys.executable, __file__])
    run_lab()
