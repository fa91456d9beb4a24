# shellcheck shell=bash
# kube-state-metrics, under the name that its manifests give, with the layout of its Dockerfile.

# Prints the directory of its manifests.
cmd_load-kube-state-metrics() (
  local archives=() name=kube-state-metrics module=k8s.io/kube-state-metrics/v2
  require_up
  build_programs "$name"
  cached "registry.k8s.io/$name/$name:v$(required_version "$name" "$module")" --distroless --user nobody \
    --entrypoint "/$name --port=8080 --telemetry-port=8081" "$PROGRAMS/$name/bin/$name:/$name"
  load_everywhere "${archives[@]}"
  require_go
  in_module "$name" mod download "$module"
  echo "$(in_module "$name" list -m -f '{{.Dir}}' "$module")/examples/standard"
)
