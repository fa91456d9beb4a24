# shellcheck shell=bash
# Storage: a CSI driver whose volumes are directories, behind the real provisioner, snapshotter and snapshot controller.

CSI=$PROGRAMS/csi

# The CRDs are kept beside the programs, so that a host starts without Go.
install_csi() {
  local module=github.com/kubernetes-csi/external-snapshotter/client/v8 source
  build_programs csi
  [[ ! $CSI/crds.yaml -nt $CSI/go.mod ]] || return 0
  require_go
  in_module csi mod download "$module"
  source=$(in_module csi list -m -f '{{.Dir}}' "$module")
  cat "$source"/config/crd/snapshot.storage.k8s.io_*.yaml >"$CSI/crds.partial"
  mv "$CSI/crds.partial" "$CSI/crds.yaml"
}

cmd_install-csi() {
  install_csi
  echo "$CSI"
}

start_csi() {
  on_lan kubectl create -f "$CSI/crds.yaml" >/dev/null
  retry 60 on_lan kubectl apply -f "$HERE/storage.yaml"
  spawn csi "$NAME" "$HERE/csi-init" "$CSI/bin" "$STATE/csi"
}

has_csi_driver() { [[ -n $(on_lan kubectl get csinode "$1" -o 'jsonpath={.spec.drivers[*].name}') ]]; }

# With the flags of the build, so that nothing is compiled again.
cmd_lint-csi() {
  local unformatted
  require_go
  unformatted=$("$(go env GOROOT)/bin/gofmt" -l "$MODULES")
  [[ -z $unformatted ]] || die "gofmt would change $unformatted"
  in_module csi vet "${GO_FLAGS[@]}" ./...
}
