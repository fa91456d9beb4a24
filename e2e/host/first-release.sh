# shellcheck shell=bash
# Sublet's first release, from which an upgrade must work.

FIRST_RELEASE=16ff0d6

# It has a build directory of its own, since cargo would take one checkout's crates for the other's.
build_first_release() {
  local home=$1
  [[ ! -x $home/sublet ]] || return 0
  git -C "$HERE" cat-file -e "$FIRST_RELEASE^{commit}" ||
    die "the test of an upgrade needs the commit $FIRST_RELEASE; fetch the repository's history"
  say "building Sublet $FIRST_RELEASE, once"
  mkdir -p "$home/source"
  git -C "$HERE/../.." archive "$FIRST_RELEASE" | tar --extract --directory "$home/source"
  (cd "$home/source" && CARGO_BUILD_BUILD_DIR=$home/build CARGO_TARGET_DIR=$home/build CARGO_INCREMENTAL=0 \
    cargo build --quiet --locked --package sublet --bin sublet)
  install --strip "$home/build/debug/sublet" "$home/sublet"
  rm -rf "$home/build"
}

# This needs the machine's network, which the tests lack. The test that loads the release waits here until it is built.
cmd_install-first-release() (
  local etcd=$PROGRAMS/etcd-3.5.16/bin coredns=$PROGRAMS/coredns-1.8.4
  exec 8>"$PROGRAMS/first-release.lock"
  flock 8
  [[ -x $etcd/etcd ]] || unpack_from_debian_13 "$etcd" etcd-server etcd-client
  [[ -x $coredns/bin/coredns ]] || conda_install "$coredns" coredns=1.8.4
  build_first_release "$PROGRAMS/sublet-$FIRST_RELEASE"
)

cmd_load-first-release() {
  local archives=() home=$PROGRAMS/sublet-$FIRST_RELEASE
  require_up
  cmd_install-first-release
  cached "sublet.test/sublet:$FIRST_RELEASE" --distroless --user 65532 --entrypoint /sublet "$home/sublet:/sublet"
  first_release_stand_ins
  load_everywhere "${archives[@]}"
  echo "$home/source/charts/sublet"
}
