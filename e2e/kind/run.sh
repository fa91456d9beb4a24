#!/usr/bin/env bash
# The steps of .github/workflows/kind.yaml. They leave addresses, routes and services behind on the machine.
set -euo pipefail
cd "$(dirname "$0")/../.."

[[ ${GITHUB_ACTIONS:-} == true ]] || { echo "$0 is only for a runner that is thrown away afterwards" >&2; exit 2; }

STATE=$RUNNER_TEMP/kind
IMAGE=sublet.test/sublet:kind
# node1 to node3, as Docker knows them.
WORKERS=(sublet-worker sublet-worker2 sublet-worker3)
CONTROL_PLANE=sublet-control-plane
# As in cluster.yaml.
SERVICE_RANGE=10.96.0.0/16
VOLUMES=/srv/sublet-volumes
# As in e2e/host/common.sh.
GATEWAY=10.200.0.1
PUBLIC_ADDRESS=198.51.100.1

export KUBECONFIG=$STATE/kubeconfig KIND_CLUSTER_NAME=sublet
export PATH=$STATE/bin:$PWD/target/debug:$PATH
TARGET=(--kubeconfig "$KUBECONFIG" --image "$IMAGE" --values e2e/kind/values.yaml)

address_of() { kubectl get node "$1" --output 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}'; }

cmd_build() {
  docker build --tag "$IMAGE" .
  # The runner's disk is small.
  docker builder prune --all --force >/dev/null
  # The same targets as xtask's, so that it builds nothing again.
  cargo build --locked --workspace --bins --test parallel --test serial
}

# cmd_up NODE_IMAGE
cmd_up() {
  local index
  mkdir -p "$STATE/bin"
  sudo mkdir -p "$VOLUMES"
  kind create cluster --config e2e/kind/cluster.yaml --image "$1" --retain --wait 3m
  for index in "${!WORKERS[@]}"; do
    # kindnet takes the host name for the node's name. Were they to differ, it would enforce no NetworkPolicy.
    docker exec "${WORKERS[index]}" hostname "node$((index + 1))"
    # The differential tests compare Events, which differ for the first pod that pulls an image.
    docker exec "${WORKERS[index]}" crictl pull busybox:1.35
  done
  kubectl --namespace kube-system rollout restart daemonset/kindnet
  kubectl --namespace kube-system rollout status daemonset/kindnet --timeout 5m
  kubectl wait --for condition=Ready nodes --all --timeout 3m
  kind load docker-image "$IMAGE"
}

cmd_demo() { cargo xtask demo "${TARGET[@]}"; }

cmd_trial() { sublet doctor --trial; }

# load NAME ARGUMENT...
load() {
  e2e/host/local-host image "$STATE/image.tar" "sublet.test/$1:dev" "${@:2}"
  kind load image-archive "$STATE/image.tar"
}

supply_programs() {
  local program
  for program in traefik prometheus rclone age; do
    micromamba create --yes --quiet --prefix "$STATE/$program" --channel conda-forge "$program"
  done
  load fixture --busybox --entrypoint /fixture target/debug/fixture:/fixture
  load traefik --entrypoint /traefik "$STATE/traefik/bin/traefik:/traefik"
  load prometheus --entrypoint /prometheus "$STATE/prometheus/bin/prometheus:/prometheus"
  load rclone --busybox "$STATE/rclone/bin/rclone:/rclone"
  docker create --name etcdctl registry.k8s.io/etcd:v3.6.14
  docker cp etcdctl:/usr/local/bin/etcdctl "$STATE/bin/"
  docker cp etcdctl:/usr/local/bin/etcdutl "$STATE/bin/"
  cp "$STATE/age/bin/age" "$STATE/bin/"
}

# Unlike kind's own class, the local host's bind at once, grow, clone and take snapshots, as the tests expect.
supply_storage() {
  local csi index
  csi=$(e2e/host/local-host install-csi)
  kubectl delete storageclass standard
  kubectl create --filename "$csi/crds.yaml"
  kubectl wait --for condition=Established --filename "$csi/crds.yaml"
  kubectl apply --filename e2e/host/storage.yaml
  # It needs root to copy and remove what pods wrote.
  sudo systemd-run --unit sublet-csi --setenv "KUBECONFIG=$KUBECONFIG" --setenv "PATH=$PATH" \
    "$PWD/e2e/host/csi-init" "$csi/bin" "$VOLUMES"
  for index in "${!WORKERS[@]}"; do
    docker cp "$csi/bin/directory-driver" "${WORKERS[index]}:/usr/local/bin/"
    docker exec "${WORKERS[index]}" systemd-run --property Restart=always --property RestartSec=1 \
      /usr/local/bin/directory-driver --node "node$((index + 1))" --directory "$VOLUMES" \
      --socket /var/lib/kubelet/plugins_registry/directory.sock
  done
}

supply_network() {
  local control_plane node
  control_plane=$(address_of "$CONTROL_PLANE")
  sudo ip route add "$SERVICE_RANGE" via "$control_plane"
  for node in node1 node2 node3; do
    sudo ip route add "$(kubectl get node "$node" --output 'jsonpath={.spec.podCIDR}')" via "$(address_of "$node")"
  done
  # One test goes through a proxy, and clients may take none to a loopback address.
  kubectl config set-cluster kind-sublet --server "https://$control_plane:6443"

  # The runner is the nodes' default route, so pods reach these.
  sudo ip address add "$GATEWAY/32" dev lo
  sudo ip address add "$PUBLIC_ADDRESS/32" dev lo
  # It takes the place of Docker's resolver, by which the kubelets find the control plane.
  sudo dnsmasq --conf-file=/dev/null --bind-interfaces --listen-address="$GATEWAY" --domain-needed --local=/test/ \
    --host-record="outside.test,$PUBLIC_ADDRESS" --host-record="$CONTROL_PLANE,$control_plane"
  for node in "${WORKERS[@]}"; do docker exec "$node" sh -c "echo nameserver $GATEWAY >/etc/resolv.conf"; done
}

# Gives the tests what they have on the local host.
cmd_supply() {
  kubectl delete namespace demo --timeout 5m
  sudo apt-get update -qq
  sudo apt-get install -y -qq --no-install-recommends busybox-static dnsmasq-base
  supply_programs
  supply_storage
  supply_network
}

# cmd_test MINOR
cmd_test() {
  local arguments
  mapfile -t arguments < <(sed -n 's/^[a-z]/--skip=&/p' e2e/kind/skipped.txt)
  # The suite is written for a host of 1.34. The others run the tests of e2e/xtask/src/interop.rs, but for the one
  # that needs a kubeadm of the host's version.
  if [[ $1 != 1.34 ]]; then
    arguments+=(trial:: newer_fields:: versions:: streams::every_stream --skip=versions::the_catalogue_pairs)
  fi
  cargo xtask test --only parallel "${TARGET[@]}" "${arguments[@]}"
}

cmd_diagnose() {
  # Any part may be missing, depending on how far the run came.
  set +e
  mkdir -p "$STATE/diagnostics"
  kubectl get nodes,virtualclusters,pods,persistentvolumeclaims --all-namespaces --output wide
  kubectl events --all-namespaces --types Warning | tail --lines 200
  kubectl --namespace sublet-system logs --selector app.kubernetes.io/component=operator --prefix --tail 200
  sudo journalctl --unit sublet-csi --no-pager --lines 50
  df --human-readable /
  sublet support-bundle --all-namespaces --directory "$STATE/diagnostics/sublet"
  kind export logs "$STATE/diagnostics/kind"
  tar -czf "$RUNNER_TEMP/diagnostics.tar.gz" -C "$STATE" diagnostics
}

[[ $(type -t "cmd_${1:-}") == function ]] ||
  { echo "Usage: $0 build | up NODE_IMAGE | demo | trial | supply | test MINOR | diagnose" >&2; exit 2; }
"cmd_$1" "${@:2}"
