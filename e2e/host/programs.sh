# shellcheck shell=bash
# Builds the programs that neither Debian nor conda-forge has, from the Go modules named under e2e/programs.

MODULES=$HERE/../programs
GO_FLAGS=(-buildvcs=false -gcflags=all=-dwarf=false)

require_go() {
  [[ $(go env GOVERSION 2>/dev/null) =~ ^go1\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 26)) && return
  [[ -x $TOOLS/extras/go/bin/go ]] || conda_install "$TOOLS/extras/go" go-nocgo=1.26
  PATH=$TOOLS/extras/go/bin:$PATH
}

# required_version NAME MODULE: the version, without its v, that e2e/programs/NAME asks for.
required_version() { grep -oP "^(require |\t)\Q$2\E v\K\S+" "$MODULES/$1/go.mod"; }

# Unless it is told, a Kubernetes program calls itself v0.0.0.
version_flags() {
  local version package
  [[ $1 == kubernetes-* || $1 == conformance-* ]] || return 0
  version=$(required_version "$1" k8s.io/kubernetes)
  for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
    echo -n " -X $package.gitVersion=v$version -X $package.gitMajor=1 -X $package.gitMinor=$(cut -d . -f 2 <<<"$version")"
  done
}

# in_module NAME GO_ARGUMENT...
in_module() { CGO_ENABLED=0 go -C "$MODULES/$1" "${@:2}" 2> >(grep -v '^go: downloading' >&2); }

# What a module's programs are built from: its go.mod, and any Go code of its own.
sources() { find "$MODULES/$1" -name go.mod -print0 -o -name '*.go' -print0 | LC_ALL=C sort -z | xargs -0 cat; }

# build_programs NAME...: puts the tools of each module into $PROGRAMS/NAME/bin, unless they are there.
build_programs() {
  local name prefix flags
  for name in "$@"; do
    prefix=$PROGRAMS/$name
    if [[ -f $prefix/go.mod && $(sources "$name") == "$(<"$prefix/go.mod")" ]]; then continue; fi
    require_go
    say "building $name, once"
    rm -f "$prefix/go.mod"
    flags=("${GO_FLAGS[@]}" -ldflags "-s -w$(version_flags "$name")")
    in_module "$name" build "${flags[@]}" -o "$prefix/bin/" tool
    [[ $name != conformance-* ]] ||
      in_module "$name" test -c -vet=off "${flags[@]}" -o "$prefix/bin/e2e.test" k8s.io/kubernetes/test/e2e
    # A program is named after its package.
    [[ $name != etcd-* ]] || mv "$prefix/bin/server" "$prefix/bin/etcd"
    sources "$name" >"$prefix/go.mod"
  done
}
