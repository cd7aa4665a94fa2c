#!/usr/bin/env bash
# Runs on each server: node.sh describe | host-keys | install [--no-tls] | head | worker HEAD_ADDRESS | stop
set -euo pipefail
umask 077
root=~/mehpan-ray
# uv installs Python into ~/.local/bin, which is often missing from the PATH of an SSH command.
python=$(PATH=$PATH:~/.local/bin command -v python3.14 || echo python3)
# The SSH server's address is the one in cluster.yaml and in the certificate. Ray may detect a different one.
read -r _ _ address ssh_port <<< "$SSH_CONNECTION"

write_environment() {
  cat > "$root/env.sh" <<'END'
export PATH=~/mehpan-ray/venv/bin:$PATH
export RAY_TMPDIR=/tmp/mehpan-$(id -un)
export RAY_AUTH_MODE=token
export RAY_TLS_CA_CERT=~/mehpan-ray/bundle/authority.crt
export RAY_TLS_SERVER_CERT=~/mehpan-ray/bundle/node.crt
export RAY_TLS_SERVER_KEY=~/mehpan-ray/bundle/node.key
export GRPC_VERBOSITY=NONE
export RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=disabled:
[ ! -f ~/mehpan-ray/head.sh ] || . ~/mehpan-ray/head.sh
END
  [ "${1:-}" = --no-tls ] || echo 'export RAY_USE_TLS=1' >> "$root/env.sh"
  # `ray exec` and `ray down` find Python and Ray through this line.
  local line='[ ! -f ~/mehpan-ray/env.sh ] || . ~/mehpan-ray/env.sh'
  grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >> ~/.bashrc
}

install_package() {
  chmod 700 "$root"
  [ "$("$root/venv/bin/python" --version 2> /dev/null)" = "$("$python" --version)" ] \
    || "$python" -m venv --clear "$root/venv"
  local pip=("$root/venv/bin/python" -m pip install --quiet --disable-pip-version-check)
  pip+=(--constraint "$root/code/constraints.txt")
  [ ! -d "$root/bundle/wheels" ] || pip+=(--no-index --find-links "$root/bundle/wheels")
  "${pip[@]}" "setuptools>=77"
  rm -rf "$root/code/build"
  "${pip[@]}" --no-build-isolation "$root/code"
  write_environment "$@"
}

stop_node() {
  . "$root/env.sh"
  ray stop --force > /dev/null
  # Logs, and the head's list of workers, which would keep a new head from starting them.
  rm -rf "$RAY_TMPDIR" "$root/head.sh"
}

start_node() {
  stop_node
  mkdir "$RAY_TMPDIR"
  # The head connects to the workers with the ssh that checks their host keys.
  export PATH=$root/ssh:$PATH
  ulimit -n "$(ulimit -Hn)"
  ulimit -c 0
  python -m mehpan_ray.tuning.backend.start_node --node-ip-address="$address" "$@"
}

start_head() {
  # Version 2 of the autoscaler starts no worker on listed servers.
  RAY_enable_autoscaler_v2=0 start_node --head --port=6379 --autoscaling-config="$HOME/ray_bootstrap_config.yaml" \
    --include-dashboard=false --system-config='{"automatic_object_spilling_enabled": false}'
  # A sweep on this server then joins the cluster.
  echo "export MEHPAN_HEAD_ADDRESS=$address:6379" > "$root/head.sh"
}

case $1 in
  describe) echo "$("$python" --version) on $(uname -sm)" ;;
  host-keys) ssh-keyscan -p "$ssh_port" "$address" 2> /dev/null | grep -v '^#' | cut -d ' ' -f 2,3 | paste -sd , ;;
  install) install_package "${@:2}" ;;
  stop) stop_node ;;
  head) start_head ;;
  worker) start_node --address="$2:6379" ;;
esac
