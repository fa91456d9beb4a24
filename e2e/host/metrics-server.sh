# shellcheck shell=bash
# metrics-server, under the name that its release manifest gives.

# Prints the directory of the release's kustomization.
cmd_load-metrics-server() (
  local archives=() module=sigs.k8s.io/metrics-server
  require_up
  build_programs metrics-server
  cached "registry.k8s.io/metrics-server/metrics-server:v$(required_version metrics-server "$module")" --distroless \
    --user 65534 --entrypoint /metrics-server "$PROGRAMS/metrics-server/bin/metrics-server:/metrics-server"
  load_everywhere "${archives[@]}"
  require_go
  in_module metrics-server mod download "$module"
  in_module metrics-server list -m -f '{{.Dir}}/manifests/overlays/release' "$module"
)
