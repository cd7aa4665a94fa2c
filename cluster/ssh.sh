#!/usr/bin/env bash
# ssh that accepts only the host keys in the known_hosts file beside it. `make cluster` installs it as `ssh`.
# Ray passes options that disable the check, and ssh uses the first value of each option.
set -euo pipefail
directory=$(cd "$(dirname "$0")" && pwd)
options=(-o StrictHostKeyChecking=yes -o "UserKnownHostsFile=\"$directory/known_hosts\"")
options+=(-o GlobalKnownHostsFile=/dev/null -o UpdateHostKeys=no)
ssh=$(type -ap ssh | while read -r path; do [ "$path" -ef "$0" ] || echo "$path"; done | sed -n 1p)

[ "$1" = --relay ] || exec "$ssh" "${options[@]}" "$@"

# `--relay USER HOST` is a ProxyCommand: it carries Ray's unchecked connection inside a checked one, to the same sshd.
# Unlike `ssh -W`, this works where TCP forwarding is disabled.
relay='read -r _ _ address port <<< "$SSH_CONNECTION"; exec 3<> "/dev/tcp/$address/$port"
  cat <&0 >&3 & cat <&3 & wait -n; kill $(jobs -p) 2> /dev/null; true'
options+=(-T -o ControlPath=none -o IdentitiesOnly=yes -i "$directory/../ssh_key")
# Ray's ssh discards the standard error of a ProxyCommand, so the reason for a failure goes to the terminal.
{ errors=$("$ssh" "${options[@]}" -l "$2" -- "$3" "$relay" 2>&1 >&4); } 4>&1 || echo "$errors" > /dev/tty
