# shellcheck shell=bash
# virtual-kubelet, whose one provider is a mock.

# Prints the directory of its manifests, and on the next line its image.
cmd_load-virtual-kubelet() (
  local archives=() module=github.com/virtual-kubelet/virtual-kubelet image
  require_up
  build_programs virtual-kubelet
  image=sublet.test/virtual-kubelet:v$(required_version virtual-kubelet "$module")
  cached "$image" --busybox "$PROGRAMS/virtual-kubelet/bin/virtual-kubelet:/virtual-kubelet"
  load_everywhere "${archives[@]}"
  require_go
  in_module virtual-kubelet mod download "$module"
  echo "$(in_module virtual-kubelet list -m -f '{{.Dir}}' "$module")/hack/skaffold/virtual-kubelet"
  echo "$image"
)
