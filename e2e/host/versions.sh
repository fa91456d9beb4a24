# shellcheck shell=bash
# Which programs the local host has for each minor version of Kubernetes.

# The modules under e2e/programs that hold its etcd and its CoreDNS.
declare -A ETCD=([1.32]=3.5 [1.33]=3.5 [1.34]=3.6 [1.35]=3.6 [1.36]=3.6 [1.37]=3.7)
declare -A COREDNS=([1.32]=1.12.1 [1.33]=1.12.1 [1.34]=1.12.1 [1.35]=1.13.1 [1.36]=1.14.2 [1.37]=1.14.6)
# The releases that conda-forge has. The others are built.
declare -A PACKAGED=([1.32]=1.32.3 [1.33]=1.33.4 [1.34]=$PACKAGED_VERSION)

kubernetes_version() { echo "${PACKAGED[$1]:-$(required_version "kubernetes-$1" k8s.io/kubernetes)}"; }

etcd_image() { echo "etcd:v$(required_version "etcd-${ETCD[$1]}" go.etcd.io/etcd/server/v3)"; }

dns_image() { echo "coredns/coredns:v${COREDNS[$1]}"; }

kubernetes_prefix() { if [[ $1 == "$PACKAGED_MINOR" ]]; then echo "$TOOLS"; else echo "$PROGRAMS/kubernetes-$1"; fi; }

# The nodes have no cgroups, and without them the kubelet of 1.36.8 panics when a container with requests follows an
# init container. 1.35.12 has the same code. Those hosts get an earlier one, within the version skew policy.
kubelet_program() {
  case $MINOR in
    1.35 | 1.36) echo "$TOOLS/bin/kubelet" ;;
    *) command -v kubelet ;;
  esac
}

install_minor() {
  local prefix
  [[ -v "ETCD[$1]" ]] || die "the local host has no Kubernetes '$1'; it has 1.32 to 1.37"
  prefix=$(kubernetes_prefix "$1")
  build_programs go-runner "etcd-${ETCD[$1]}" "coredns-${COREDNS[$1]}"
  if [[ ! -v "PACKAGED[$1]" ]]; then
    build_programs "kubernetes-$1"
  elif [[ ! -x $prefix/bin/kubelet ]]; then
    conda_install "$prefix" --no-deps kubernetes-{server,node,client}"=${PACKAGED[$1]}"
  fi
}

# Makes this the host's own Kubernetes.
use_minor() {
  [[ $1 =~ ^1\.3[3-7]$ ]] || die "the local host cannot run Kubernetes '$1'; it can run 1.33 to 1.37"
  MINOR=$1
  PATH=$(kubernetes_prefix "$MINOR")/bin:$PROGRAMS/etcd-${ETCD[$MINOR]}/bin:$PROGRAMS/kube-router/bin:$PATH
}

# A tenant may skip no minor version, nor be newer than its host.
cmd_loaded-minors() {
  local minor=$MINOR minors=() image=$STATE/${NODES[0]}/images/registry.k8s.io_kube-apiserver
  require_up
  while [[ -v "ETCD[$minor]" && -e $image:v$(kubernetes_version "$minor") ]]; do
    minors=("$minor" "${minors[@]}")
    minor=1.$((${minor#1.} - 1))
  done
  echo "${minors[*]}"
}

cmd_versions() {
  local minor entries=()
  for minor in $(printf '%s\n' "${!ETCD[@]}" | sort); do
    entries+=("$(printf '{"minor": "%s", "kubernetes": "%s", "etcd": "%s", "dns": "%s"}' \
      "$minor" "$(kubernetes_version "$minor")" "$(etcd_image "$minor")" "$(dns_image "$minor")")")
  done
  (IFS=, && echo "[${entries[*]}]")
}
