# shellcheck shell=bash disable=SC2153
# Puts images on the nodes.

# load_on NODE ARCHIVE...
# The node's `images` directory has a file for each name loaded, which holds the digest of the image behind it.
load_on() {
  local node=$1 records=$STATE/$1/images archive tags reference config loaded
  shift
  for archive in "$@"; do
    # Only a config that is named by its digest says what an archive holds. Any other may replace any image.
    tags=$(tar -xOf "$archive" manifest.json 2>/dev/null |
      jq -r '.[] | select(.Config | test("[0-9a-f]{64}")) | "\(.RepoTags[]?) \(.Config)"') || tags=
    if [[ -z $tags ]]; then
      on_containerd "$node" images import "$archive" >/dev/null
      find "$records" -type f -exec truncate --size 0 {} +
      continue
    fi
    loaded=true
    while read -r reference config; do
      grep -qsxF "$config" "$records/${reference//\//_}" || loaded=false
    done <<<"$tags"
    if $loaded; then continue; fi
    on_containerd "$node" images import "$archive" >/dev/null
    while read -r reference config; do echo "$config" >"$records/${reference//\//_}"; done <<<"$tags"
  done
}

load_everywhere() {
  local node jobs=()
  for node in "${NODES[@]}"; do
    running "$node" || die "$node is stopped; start it with 'local-host start-node $node'"
  done
  for node in "${NODES[@]}"; do
    { retry 60 on_containerd "$node" version; load_on "$node" "$@"; } &
    jobs+=($!)
  done
  await_jobs "${jobs[@]}"
}

# cached REF ARGUMENT...: adds an archive to the caller's `archives`, and writes it only the first time.
cached() {
  local archive
  archive=$TOOLS/images/$(echo "$@" | digest - "$HERE/archive.sh" | digest).tar
  [[ -f $archive ]] || cmd_image "$archive" "$@"
  archives+=("$archive")
}

load_base_images() {
  local archives=()
  cached "$PAUSE_IMAGE" --busybox --entrypoint "sleep 2147483647"
  cached "docker.io/library/busybox:$(busybox | grep -oPm 1 'BusyBox v\K\d+\.\d+')" --busybox
  stand_ins_of "$MINOR"
  load_everywhere "${archives[@]}"
}

cmd_load() {
  local archive
  (($#)) || usage
  for archive in "$@"; do [[ -f $archive ]] || die "$archive is not a file"; done
  require_up
  load_everywhere "$@"
}

cmd_load-minor() {
  local archives=() minor
  (($#)) || usage
  require_up
  for minor in "$@"; do
    install_minor "$minor"
    stand_ins_of "$minor"
  done
  load_everywhere "${archives[@]}"
}

cmd_extras() {
  local archives=() prefix program
  cmd_load-minor 1.32 1.33 "$PACKAGED_MINOR"
  for program in traefik prometheus; do
    prefix=$TOOLS/extras/$program
    [[ -x $prefix/bin/$program ]] || conda_install "$prefix" "$program"
    cached "sublet.test/$program:dev" --entrypoint "/$program" "$prefix/bin/$program:/$program"
  done
  backup_images
  chart_images
  load_everywhere "${archives[@]}"
}
