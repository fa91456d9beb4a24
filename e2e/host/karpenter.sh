# shellcheck shell=bash
# Karpenter with its KWOK provider, and kwok, which acts as the kubelet of its nodes. Both programs are called kwok, so
# each has a module of its own.

# Prints Karpenter's program and its module's directory, and then the same of kwok, one to a line.
cmd_load-karpenter() {
  local pair name module
  build_programs karpenter karpenter/kwok
  require_go
  for pair in karpenter:sigs.k8s.io/karpenter karpenter/kwok:sigs.k8s.io/kwok; do
    name=${pair%:*} module=${pair#*:}
    echo "$PROGRAMS/$name/bin/kwok"
    in_module "$name" mod download "$module"
    in_module "$name" list -m -f '{{.Dir}}' "$module"
  done
}
