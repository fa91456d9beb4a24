# shellcheck shell=bash
# The kubelet plugin of upstream's example DRA driver, at the path of its Dockerfile.

# Prints its chart, and on the next line its image.
cmd_load-dra-example-driver() (
  local archives=() module=sigs.k8s.io/dra-example-driver program=dra-example-kubeletplugin image
  require_up
  build_programs dra-example-driver
  image=registry.k8s.io/dra-example-driver/dra-example-driver:v$(required_version dra-example-driver "$module")
  cached "$image" --busybox --user 0 "$PROGRAMS/dra-example-driver/bin/$program:/usr/bin/$program"
  load_everywhere "${archives[@]}"
  require_go
  in_module dra-example-driver mod download "$module"
  in_module dra-example-driver list -m -f '{{.Dir}}/deployments/helm/dra-example-driver' "$module"
  echo "$image"
)
