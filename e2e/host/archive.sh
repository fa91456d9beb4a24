# shellcheck shell=bash
# Writes one-layer images in the docker-archive format. The same files always give the same bytes.

digest() { sha256sum "$@" | cut -d ' ' -f 1; }

pack() {
  tar --create --format=posix --pax-option=exthdr.name=%d/PaxHeaders/%f,delete=atime,delete=ctime \
    --xattrs --xattrs-include=security.capability --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"
}

json_list() {
  local list=
  (($# == 0)) || printf -v list '"%s",' "$@"
  echo "[${list%,}]"
}

architecture() {
  case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) uname -m ;;
  esac
}

# add_file ROOT SOURCE TARGET: the file, and the shared libraries that it needs.
add_file() {
  local root=$1 listing library
  [[ -f $2 ]] || die "$2 is not a file"
  install -D --mode 755 "$2" "$root/$3"
  listing=$(ldd "$2" 2>/dev/null) || return 0
  [[ $listing != *"not found"* ]] || die "$2 needs a library that this machine lacks: $listing"
  # A position-independent Go program links no library, yet still needs the loader.
  listing+=$'\n'$(ldd "$BASH" | grep /ld-)
  while read -r library; do
    case $library in
      /lib* | /usr/lib*) install -D --mode 755 "$library" "$root$library" ;;
      *) install -D --mode 755 "$library" "$root/usr/lib/${library##*/}" ;;
    esac
  done < <(grep -oP '/\S+(?= \(0x)' <<<"$listing" | sort -u)
}

add_busybox() {
  local busybox applet
  busybox=$(type -P busybox) || die "busybox is missing; run 'local-host install'"
  add_file "$1" "$busybox" /bin/busybox
  for applet in $("$busybox" --list); do [[ -e $1/bin/$applet ]] || ln -s busybox "$1/bin/$applet"; done
}

# Of GoogleContainerTools/distroless, base/base.bzl: its users, and no program.
add_distroless() {
  local user name id
  mkdir -p "$1/etc"
  for user in root:0 nobody:65534 nonroot:65532; do
    name=${user%:*} id=${user#*:}
    echo "$name:x:$id:$id:$name:/:/sbin/nologin" >>"$1/etc/passwd"
    echo "$name:x:$id:" >>"$1/etc/group"
  done
}

cmd_image() (
  (($# >= 2)) || usage
  local archive=$1 references=("$2") entrypoint=() command=() shell=() user='' directory='' word layer config
  shift 2
  umask 022
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch" "$archive.$BASHPID"' EXIT
  mkdir -p "$scratch/root/tmp"
  chmod 1777 "$scratch/root/tmp"
  while (($#)); do
    case $1 in
      --busybox) add_busybox "$scratch/root"; shell=(sh) ;;
      --entrypoint) read -ra entrypoint <<<"${2:?--entrypoint needs a value}" && shift ;;
      --command) read -ra command <<<"${2:?--command needs a value}" && shift ;;
      --distroless) add_distroless "$scratch/root" ;;
      --directory) directory=${2:?--directory needs a value} && shift && mkdir -p "$scratch/root$directory" ;;
      --setcap) setcap "${2%%:*}" "$scratch/root${2#*:}"; shift ;;
      --tree) cp -a "${2:?--tree needs a value}/." "$scratch/root" && shift ;;
      --user) user=${2:?--user needs a value} && shift ;;
      --tag) references+=("${2:?--tag needs a value}") && shift ;;
      *:/*) add_file "$scratch/root" "${1%:*}" "${1##*:}" ;;
      *) die "'$1' is neither an option nor SRC:DST with an absolute DST" ;;
    esac
    shift
  done
  ((${#entrypoint[@]} + ${#command[@]})) || command=("${shell[@]}")
  for word in "${references[@]}"; do
    [[ $word =~ ^[a-z0-9][a-z0-9._:/-]*:[A-Za-z0-9_.-]+$ ]] || die "'$word' is not an image name with a tag"
  done
  [[ "${entrypoint[*]}${command[*]}$user$directory" != *[\"\\]* ]] || die "an image's settings cannot hold quotes or backslashes"

  pack --file "$scratch/layer" --directory "$scratch/root" --transform 's|^\./||' .
  layer=$(digest "$scratch/layer")
  mv "$scratch/layer" "$scratch/$layer.tar"
  cat >"$scratch/config" <<JSON
{"architecture": "$(architecture)", "os": "linux", "created": "1970-01-01T00:00:00Z",
 "config": {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], "User": "$user", "WorkingDir": "$directory",
            "Entrypoint": $(json_list "${entrypoint[@]}"), "Cmd": $(json_list "${command[@]}")},
 "history": [{"created": "1970-01-01T00:00:00Z"}],
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$layer"]}}
JSON
  config=$(digest "$scratch/config")
  mv "$scratch/config" "$scratch/$config.json"
  cat >"$scratch/manifest.json" <<JSON
[{"Config": "$config.json", "RepoTags": $(json_list "${references[@]}"), "Layers": ["$layer.tar"]}]
JSON
  mkdir -p "$(dirname "$archive")"
  pack --directory "$scratch" manifest.json "$config.json" "$layer.tar" >"$archive.$BASHPID"
  mv "$archive.$BASHPID" "$archive"
)
