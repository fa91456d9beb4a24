# shellcheck shell=bash
# Flux's source and kustomize controllers, under the names that their manifests give, and an S3 server for their source.

cmd_load-flux() (
  local archives=() rclone=$TOOLS/extras/rclone controller module
  require_up
  build_programs flux
  [[ -x $rclone/bin/rclone ]] || conda_install "$rclone" rclone
  cached sublet.test/rclone:dev --busybox "$rclone/bin/rclone:/rclone"
  require_go
  for controller in source-controller kustomize-controller; do
    module=github.com/fluxcd/$controller
    cached "docker.io/fluxcd/$controller:v$(required_version flux "$module")" --user 65534:65534 \
      --entrypoint "$controller" "$PROGRAMS/flux/bin/$controller:/usr/local/bin/$controller"
    in_module flux mod download "$module"
    in_module flux list -m -f '{{.Dir}}' "$module"
  done
  load_everywhere "${archives[@]}"
)
