# shellcheck shell=bash disable=SC2153
# Stand-ins for published images. Each has the user, entrypoint, programs, paths and file capabilities of the Dockerfile
# that is named above it, and no other program. A program that is not linked statically brings its libraries.

# require_version VERSION COMMAND...: an older program never goes under a newer name.
require_version() {
  local said
  said=$("${@:2}")
  grep -qP "(?<![\d.])\Q$1\E(?![\d.])" <<<"$said" || die "$2 is not version $1: it says $said"
}

# kubernetes/kubernetes: build/server-image/Dockerfile, on kubernetes/release: images/build/go-runner/Dockerfile.
# kubernetes_stand_in NAME MINOR PROGRAM [OPTION...]
kubernetes_stand_in() {
  local file version
  file=$(kubernetes_prefix "$2")/bin/$3
  version=$(kubernetes_version "$2")
  require_version "$version" "$file" --version
  cached "$1:v$version" --distroless --user 0 --entrypoint /go-runner \
    "$PROGRAMS/go-runner/bin/kube-log-runner:/go-runner" "$file:/usr/local/bin/$3" "${@:4}"
}

# Adds the images of a minor version of Kubernetes to the caller's `archives`.
stand_ins_of() {
  local program etcd=$PROGRAMS/etcd-${ETCD[$1]}/bin coredns=$PROGRAMS/coredns-${COREDNS[$1]}/bin/coredns image
  # kubernetes/kubernetes: build/server-image/kube-apiserver/Dockerfile.
  kubernetes_stand_in registry.k8s.io/kube-apiserver "$1" kube-apiserver \
    --setcap cap_net_bind_service=+ep:/usr/local/bin/kube-apiserver
  for program in kube-controller-manager kube-scheduler; do
    kubernetes_stand_in "registry.k8s.io/$program" "$1" "$program"
  done
  # etcd-io/etcd: Dockerfile.
  image=$(etcd_image "$1")
  require_version "${image#*:v}" "$etcd/etcd" --version
  cached "registry.k8s.io/$image" --distroless --user 0 --directory /var/lib/etcd --command /usr/local/bin/etcd \
    "$etcd/etcd:/usr/local/bin/etcd" "$etcd/etcdctl:/usr/local/bin/etcdctl" "$etcd/etcdutl:/usr/local/bin/etcdutl"
  # coredns/coredns: Dockerfile.
  require_version "${COREDNS[$1]}" "$coredns" -version
  cached "registry.k8s.io/$(dns_image "$1")" --distroless --user nonroot:nonroot --entrypoint /coredns \
    "$coredns:/coredns" --setcap cap_net_bind_service=+ep:/coredns
}

first_release_stand_ins() {
  local etcd=$PROGRAMS/etcd-3.5.16/bin coredns=$PROGRAMS/coredns-1.8.4
  # kubernetes/kubernetes: cluster/images/etcd/Dockerfile. It has no etcdutl. Its shell and migration tool are left out.
  require_version 3.5.16 "$etcd/etcd" --version
  cached registry.k8s.io/etcd:3.5.16-0 --distroless --user 0 --entrypoint /go-runner \
    "$PROGRAMS/go-runner/bin/kube-log-runner:/go-runner" \
    "$etcd/etcd:/usr/local/bin/etcd" "$etcd/etcdctl:/usr/local/bin/etcdctl"
  # coredns/coredns: Dockerfile, at v1.8.4.
  require_version 1.8.4 "$coredns/bin/coredns" -version
  cached registry.k8s.io/coredns/coredns:v1.8.4 --entrypoint /coredns "$coredns/bin/coredns:/coredns"
  # No published image is like this one. That release cannot execute a file with a capability.
  kubernetes_stand_in sublet.test/kube-apiserver-without-capability "$PACKAGED_MINOR" kube-apiserver
}
