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

cmd_load-first-release() {
  local archives=() home=$PROGRAMS/sublet-$FIRST_RELEASE
  require_up
  build_first_release "$home"
  cached "sublet.test/sublet:$FIRST_RELEASE" --distroless --user 65532 --entrypoint /sublet "$home/sublet:/sublet"
  first_release_stand_ins
  load_everywhere "${archives[@]}"
  echo "$home/source/charts/sublet"
}
