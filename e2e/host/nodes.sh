# shellcheck shell=bash
# The nodes: each a network namespace and a PID namespace with a kubelet, kube-proxy, kube-router, containerd and runc.

PAUSE_IMAGE=sublet.test/pause:1
ZONES=(a b c)

node_address() { echo "10.200.0.$((10 + ${1#node}))"; }

pod_range() { echo "10.244.${1#node}.0/24"; }

require_node() {
  [[ $1 =~ ^node[0-9]+$ && " ${NODES[*]} " == *" $1 "* ]] || die "there is no node '$1'; the nodes are ${NODES[*]}"
  require_up
}

on_containerd() { ctr --address "$STATE/$1/run/containerd/containerd.sock" --namespace k8s.io "${@:2}"; }

connect_node() {
  local node=$1 netns=$NAME-$1
  ip netns add "$netns"
  # The hardware address outlives a restart, so the neighbours' ARP caches stay right.
  ip -n "$NAME" link add "$node" type veth peer name eth0 address "02:00:00:00:01:0${node#node}" netns "$netns"
  ip -n "$NAME" link set "$node" master lan up
  ip -n "$NAME" route replace "$(pod_range "$node")" via "$(node_address "$node")"
  ip -n "$netns" addr add "$(node_address "$node")/24" dev eth0
  ip -n "$netns" link set lo up
  ip -n "$netns" link set eth0 up
  ip -n "$netns" route add default via "$GATEWAY"
}

disconnect_node() {
  # The kernel would remove the link with the namespace, but only some time later.
  ip -n "$NAME" link delete "$1" 2>/dev/null || true
  delete_netns "$NAME-$1"
}

configure_node() {
  local dir=$STATE/$1
  mkdir -p "$dir"/{cni,images,lib,log,run}
  echo "nameserver $GATEWAY" >"$dir/resolv.conf"
  # In rootless mode runc goes on without a cgroup when it may not create one.
  printf '#!/bin/sh\nexec runc --rootless=true "$@"\n' >"$dir/runc"
  chmod +x "$dir/runc"
  cat >"$dir/cni/10-sublet.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "sublet", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "subnet": "$(pod_range "$1")"}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
JSON
  cat >"$dir/containerd.toml" <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE_IMAGE"
  restrict_oom_score_adj = true  # CAP_SYS_RESOURCE may be missing
  disable_cgroup = true
  disable_apparmor = true
  disable_hugetlb_controller = true
  cni = { bin_dir = "$TOOLS/lib/cni", conf_dir = "$dir/cni" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = { BinaryName = "$dir/runc" }
[plugins."io.containerd.internal.v1.opt"]
  path = "/var/lib/containerd-opt"
TOML
  cat >"$dir/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $STATE/pki/ca.crt}}
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
resolvConf: $dir/resolv.conf
cgroupsPerQOS: false
enforceNodeAllocatable: []
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
maxPods: 250
failSwapOn: false
failCgroupV1: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi}
volumePluginDir: /var/lib/kubelet/flex
# Renewed every 5 s, so that a busy machine stays within the short grace period.
nodeLeaseDurationSeconds: 20
YAML
}

boot_node() {
  local node=$1
  disconnect_node "$node"
  rm -rf --one-file-system "$STATE/$node/run"
  configure_node "$node"
  connect_node "$node"
  spawn "$node" "$NAME-$node" "$HERE/node-init" "$node" "$STATE/$node" "$(node_address "$node")" \
    "${ZONES[${node#node} - 1]}" "$(kubelet_program)" "$CSI/bin/directory-driver" "$STATE/csi"
}

# The Node object may still say Ready from before a short outage, so the programs themselves are asked too.
await_node() {
  local enter=(nsenter "--net=/run/netns/$NAME-$1" "${NO_PROXIES[@]}")
  retry 120 "${enter[@]}" busybox wget -qO- http://127.0.0.1:10248/healthz
  retry 120 "${enter[@]}" iptables -t nat -S KUBE-SERVICES 2
  retry 120 "${enter[@]}" iptables -S KUBE-ROUTER-FORWARD 1
  retry 120 on_lan kubectl wait --for condition=Ready "node/$1" --timeout 10s
  retry 120 has_csi_driver "$1"
}

# Service addresses are reached through one node's kube-proxy. Moving the route breaks open connections, so it
# stays where it is for as long as that node runs.
route_services() {
  local node route
  route=$(ip -n "$NAME" route show "$SERVICE_RANGE")
  for node in "${NODES[@]}"; do
    if [[ $route == *" via $(node_address "$node") "* ]] && running "$node"; then return; fi
  done
  for node in "${NODES[@]}"; do
    if running "$node"; then
      ip -n "$NAME" route replace "$SERVICE_RANGE" via "$(node_address "$node")"
      return
    fi
  done
}

cmd_stop-node() {
  (($# == 1)) || usage
  require_node "$1"
  # The link goes first: a machine that loses power does not close its connections.
  disconnect_node "$1"
  stop "$1"
  route_services
}

cmd_start-node() {
  (($# == 1)) || usage
  require_node "$1"
  running "$1" || boot_node "$1"
  await_node "$1"
  route_services
}

cmd_pid() {
  (($# == 2)) || usage
  require_node "$1"
  local container=${2#containerd://} spawned inner namespace pid parent
  spawned=$(recorded_pid "$1") || die "$1 is stopped"
  namespace=$(readlink "/proc/$spawned/ns/pid_for_children")
  inner=$(on_containerd "$1" tasks list | awk -v id="$container" '$1 == id && $3 != "STOPPED" {print $2}')
  [[ -n $inner ]] || die "no container $container runs on $1"
  # Each node numbers its own processes. The right one has a shim of this node as its parent.
  while read -r pid parent; do
    if [[ $(readlink "/proc/$parent/ns/pid") == "$namespace" ]]; then
      echo "$pid"
      return
    fi
  done < <(grep -shE '^(PPid|NSpid):' /proc/[0-9]*/status |
    awk -v inner="$inner" '$1 == "PPid:" {parent = $2} $1 == "NSpid:" && $3 == inner {print $2, parent}')
  die "container $container has ended"
}

cmd_signal() {
  (($# == 3)) || usage
  local pid
  pid=$(cmd_pid "$1" "$2")
  kill -s "$3" "$pid"
}
