# shellcheck shell=bash
# Kueue's manager, with the layout of its Dockerfile.

# Prints its chart, and on the next line its image.
cmd_load-kueue() (
  local archives=() module=sigs.k8s.io/kueue image
  require_up
  build_programs kueue
  image=registry.k8s.io/kueue/kueue:v$(required_version kueue "$module")
  cached "$image" --distroless --user 65532:65532 --entrypoint /manager "$PROGRAMS/kueue/bin/kueue:/manager"
  load_everywhere "${archives[@]}"
  require_go
  in_module kueue mod download "$module"
  echo "$(in_module kueue list -m -f '{{.Dir}}' "$module")/charts/kueue"
  echo "$image"
)
