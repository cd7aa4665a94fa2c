"""`make cluster` and `make cluster-stop`: create what `ray up` needs, and stop what `ray down` leaves running."""

import argparse
import ipaddress
import os
import platform
import shutil
import socket
import subprocess
import sys
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

GENERATED_DIRECTORY = Path("cluster/run-make-cluster-first")  # `ray up` prints this name if it is missing
SSH_KEY = GENERATED_DIRECTORY / "ssh_key"
BUNDLE = GENERATED_DIRECTORY / "bundle"
CHECKED_SSH = GENERATED_DIRECTORY / "ssh" / "ssh"
KNOWN_HOSTS = GENERATED_DIRECTORY / "ssh" / "known_hosts"
NODE_SCRIPT = Path("cluster/node.sh")
CERTIFICATE_DAYS = 825


def prepare_cluster(hosts: list[str], user: str, *, downloads_wheels: bool) -> None:
    addresses = {host: socket.gethostbyname(host) for host in hosts}
    GENERATED_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
    (GENERATED_DIRECTORY / ".gitignore").write_text("*\n")
    # `ray up` leaves its SSH key on the head, so it gets a dedicated key rather than the user's.
    if not SSH_KEY.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "mehpan-ray", "-f", SSH_KEY], check=True)
    CHECKED_SSH.parent.mkdir(exist_ok=True)
    shutil.copyfile("cluster/ssh.sh", CHECKED_SSH)
    CHECKED_SSH.chmod(0o700)
    KNOWN_HOSTS.touch()
    systems = {}
    for host, address in addresses.items():
        enroll_host(user, host, address)
        systems[host] = _run_node_script(user, host, "describe")
        print(f"{host}: {systems[host]}")
    _, version, _, system = systems[hosts[0]].split(maxsplit=3)
    required_version = Path(".python-version").read_text().strip()
    if len(set(systems.values())) > 1 or not version.startswith(f"{required_version}."):
        sys.exit(
            f"error: every server needs the same release of Python {required_version}, "
            f"as python{required_version} in PATH or ~/.local/bin."
        )

    shutil.rmtree(BUNDLE, ignore_errors=True)
    staging_directory = BUNDLE.with_suffix(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    write_certificates(staging_directory, set(addresses.values()))
    if downloads_wheels:
        if system != f"{platform.system()} {platform.machine()}":
            sys.exit(f"error: run `make cluster` on a {system} machine, or with WHEELS=no if the servers reach PyPI.")
        dependencies = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
        options = ["--constraint=constraints.txt", f"--python-version={version}", "--only-binary=:all:"]
        command = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={staging_directory}/wheels", *options]
        print("Downloading the wheels that the servers will install.")
        subprocess.run([*command, "setuptools>=77", *dependencies], check=True)
    staging_directory.rename(BUNDLE)
    print("Ready. Next: ray up cluster.yaml")


def enroll_host(user: str, host: str, address: str) -> None:
    """Authorize the cluster's key and record the host's keys. Only a new host is verified by the user's ssh."""
    is_recorded = subprocess.run(["ssh-keygen", "-F", host, "-f", KNOWN_HOSTS], capture_output=True).returncode == 0
    client = [str(CHECKED_SSH) if is_recorded else "ssh"]
    authorize = "read -r key; umask 077; mkdir -p .ssh; keys=.ssh/authorized_keys; "
    authorize += 'grep -qsF "$key" $keys || printf "\\n%s\\n" "$key" >> $keys'
    _run_remote(client, user, host, f"sh -c '{authorize}'", SSH_KEY.with_suffix(".pub"))
    host_keys = _run_remote([*client, "-i", str(SSH_KEY)], user, host, "bash -s host-keys", NODE_SCRIPT).split(",")
    names = ",".join(dict.fromkeys([host.lower(), address]))
    lines = dict.fromkeys([*KNOWN_HOSTS.read_text().splitlines(), *(f"{names} {key}" for key in host_keys)])
    KNOWN_HOSTS.write_text("".join(f"{line}\n" for line in lines))


def write_certificates(directory: Path, addresses: set[str]) -> None:
    """Write a certificate authority and one certificate for `addresses`. The authority's key is never saved."""
    authority_key, node_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = [x509.IPAddress(ipaddress.ip_address(address)) for address in sorted(addresses | {"127.0.0.1"})]
    now = datetime.now(UTC)
    for name, key, extension in (
        ("authority", authority_key, x509.BasicConstraints(ca=True, path_length=0)),
        ("node", node_key, x509.SubjectAlternativeName([*names, x509.DNSName("localhost")])),
    ):
        certificate = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=mehpan-ray authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN=mehpan-ray {name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=CERTIFICATE_DAYS),
        ).add_extension(extension, critical=name == "authority")
        signed = certificate.sign(authority_key, hashes.SHA256())
        (directory / f"{name}.crt").write_bytes(signed.public_bytes(serialization.Encoding.PEM))
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (directory / "node.key").touch(mode=0o600)
    (directory / "node.key").write_bytes(node_key.private_bytes(*pem))


def stop_cluster(hosts: list[str], user: str) -> None:
    """Stop the head first, or it would restart the workers. An unreachable server does not block the rest."""
    failed_hosts = []
    for host in hosts:
        try:
            _run_node_script(user, host, "stop")
            print(f"{host}: stopped")
        except subprocess.CalledProcessError:
            failed_hosts.append(host)
    if failed_hosts:
        sys.exit(f"error: could not stop Ray on {', '.join(failed_hosts)}.")


def _run_node_script(user: str, host: str, action: str) -> str:
    return _run_remote([str(CHECKED_SSH), "-i", str(SSH_KEY)], user, host, f"bash -s {action}", NODE_SCRIPT)


def _run_remote(client: list[str], user: str, host: str, command: str, stdin_path: Path) -> str:
    """Return the last line that `command` prints, since a server may print a banner first."""
    # A multiplexed connection would skip the host key check.
    ssh = [*client, "-o", "ControlPath=none", "-l", user, "--", host, command]
    output = subprocess.run(ssh, input=stdin_path.read_text(), stdout=subprocess.PIPE, text=True, check=True).stdout
    return output.strip().rpartition("\n")[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["prepare", "stop"])
    action = parser.parse_args().action
    config = yaml.safe_load(Path("cluster.yaml").read_bytes())
    hosts = [config["provider"]["head_ip"], *config["provider"]["worker_ips"]]
    user = config["auth"]["ssh_user"]
    if user == "USER_NAME" or any("_ADDRESS" in host for host in hosts):
        sys.exit("error: fill in head_ip, worker_ips and ssh_user in cluster.yaml first.")
    if str(CHECKED_SSH) not in config["auth"].get("ssh_proxy_command", ""):
        sys.exit("error: cluster.yaml would check no host key. Start again from this release's cluster.yaml.")
    if action == "stop" and not CHECKED_SSH.exists():
        sys.exit("error: no host key is recorded. Run `make cluster` first.")
    try:
        if action == "stop":
            stop_cluster(hosts, user)
        else:
            prepare_cluster(hosts, user, downloads_wheels=os.environ.get("WHEELS") != "no")
    except socket.gaierror:
        sys.exit(f"error: not all of {', '.join(hosts)} are addresses or known names. Correct cluster.yaml.")
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {Path(error.cmd[0]).name} failed; its message is above.")


if __name__ == "__main__":
    main()
