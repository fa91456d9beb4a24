# shellcheck shell=bash disable=SC2034
# Settings, and the processes of the host.

# Another name gives a second host beside the first.
NAME=${SUBLET_E2E_HOST:-sublet}
STATE=/var/tmp/$NAME-host
TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/sublet/tools
PROGRAMS=$TOOLS/programs
ADMIN_CONFIG=$STATE/admin.conf
# The newest on conda-forge, and so the newest that needs no long build.
PACKAGED_VERSION=1.34.3
PACKAGED_MINOR=${PACKAGED_VERSION%.*}
NODES=(node1 node2 node3)
GATEWAY=10.200.0.1
# Stands for the internet. It is set aside for documentation, and exists only in the host's own network namespace.
PUBLIC_ADDRESS=198.51.100.1
SERVICE_RANGE=10.96.0.0/12

# No proxy can be reached from inside.
NO_PROXIES=(env -u HTTP_PROXY -u HTTPS_PROXY -u ALL_PROXY -u http_proxy -u https_proxy -u all_proxy)
# `ip netns exec` would also unshare the mounts, and a node started from in there would be hidden from other callers.
ENTER_LAN=(nsenter "--net=/run/netns/$NAME" "${NO_PROXIES[@]}")

export PATH=$TOOLS/bin:$HERE:$PATH:/usr/sbin:/sbin

say() { echo "local-host: $*" >&2; }

die() {
  say "$@"
  exit 1
}

require_root() {
  [[ $(uname -s) == Linux ]] ||
    die "the local host needs Linux; elsewhere, aim at an existing cluster with --kubeconfig"
  ((EUID == 0)) || die "the local host needs root, to make network namespaces and run containers"
}

on_lan() { KUBECONFIG=$ADMIN_CONFIG "${ENTER_LAN[@]}" "$@"; }

# retry SECONDS COMMAND...
retry() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { say "gave up on: $* (logs are under $STATE)"; return 1; }
    sleep 0.3
  done
}

# Waits for every one of these jobs, and fails if any did.
await_jobs() {
  local job status=0
  for job in "$@"; do wait "$job" || status=1; done
  return "$status"
}

delete_netns() { [[ ! -e /run/netns/$1 ]] || ip netns delete "$1"; }

# Tells a process from a later one with the same pid, even after a reboot.
birth() { echo "$(</proc/sys/kernel/random/boot_id)/$(awk '{print $22}' "/proc/$1/stat" 2>/dev/null)"; }

# spawn LABEL NETNS COMMAND...
# Starts a command as PID 1 of its own PID namespace, so that one signal ends all it started.
spawn() {
  local label=$1 netns=$2
  shift 2
  KUBECONFIG=$ADMIN_CONFIG setsid nsenter --net="/run/netns/$netns" "${NO_PROXIES[@]}" --chdir=/ \
    unshare --pid --uts --ipc --fork --kill-child --mount-proc "$@" </dev/null >>"$STATE/log/$label.log" 2>&1 9>&- &
  echo "$! $(birth $!)" >"$STATE/pid/$label"
}

# Prints the pid that was spawned under a label, or fails if that process has ended.
recorded_pid() {
  local pid born
  [[ -f $STATE/pid/$1 ]] && read -r pid born <"$STATE/pid/$1" &&
    [[ -e /proc/$pid/ns/net && $(birth "$pid") == "$born" ]] && echo "$pid"
}

running() { recorded_pid "$1" >/dev/null; }

# Ends a spawned process tree and waits until it is gone.
stop() {
  local pid
  pid=$(recorded_pid "$1") || return 0
  pkill -KILL --parent "$pid" || true
  retry 60 test ! -e "/proc/$pid/ns/net"
}
