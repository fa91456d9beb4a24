# shellcheck shell=bash disable=SC2153
# The CloudNativePG operator, and Debian's PostgreSQL for it to run.

# unpack_postgresql DIRECTORY: Debian's would start a server if it were installed, so only its libraries are.
unpack_postgresql() (
  local package major libraries
  require_apt postgresql
  say "unpacking PostgreSQL from Debian"
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  chown _apt .
  apt-get update -qq
  major=$(apt-cache depends postgresql | grep -oP 'Depends: postgresql-\K\d+')
  local packages=("postgresql-$major" "postgresql-client-$major")
  # LLVM is only for compiling queries.
  mapfile -t libraries < <(apt-cache depends "${packages[@]}" | grep -oP 'Depends: \Klib(?!llvm)\S+')
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --no-upgrade \
    "${libraries[@]}" >/dev/null
  apt-get -qq download "${packages[@]}" tzdata
  for package in *.deb; do dpkg -x "$package" root; done
  rm -rf root/usr/share/{doc,locale,postgresql/*/man} root/usr/lib/postgresql/*/lib/{bitcode,llvmjit*}
  mv root "$1"
)

# Prints the image's name.
load_postgresql() (
  local root=$PROGRAMS/postgresql image program bin programs=()
  [[ -d $root ]] || unpack_postgresql "$root"
  trees=$(mktemp -d)
  trap 'rm -rf "$trees"' EXIT
  mkdir -p "$trees"/postgresql/{etc,usr/local/bin}
  # The operator runs PostgreSQL as the user 26, and reads its version from the tag.
  printf '%s\n' root:x:0:0::/:/bin/sh postgres:x:26:26::/var/lib/postgresql:/bin/sh >"$trees/postgresql/etc/passwd"
  printf '%s\n' root:x:0: postgres:x:26: >"$trees/postgresql/etc/group"
  bin=$(echo "$root"/usr/lib/postgresql/*/bin)
  for program in "$bin"/*; do
    ln -s "${program#"$root"}" "$trees/postgresql/usr/local/bin/"
    programs+=("$program:${program#"$root"}")
  done
  image=sublet.test/postgresql:$("$bin/postgres" --version | cut -d ' ' -f 3)
  cmd_image "$trees/postgresql.tar" "$image" --busybox --user 26 --tree "$root" --tree "$trees/postgresql" \
    "${programs[@]}"
  load_everywhere "$trees/postgresql.tar"
  echo "$image"
)

# Prints the operator's release manifest, and on the next line the image of PostgreSQL.
cmd_load-cloudnative-pg() (
  local module=github.com/cloudnative-pg/cloudnative-pg version manager
  require_up
  build_programs cloudnative-pg
  trees=$(mktemp -d)
  trap 'rm -rf "$trees"' EXIT

  # The layout of its Dockerfile, by which the operator finds the architectures that it has a program for.
  version=$(required_version cloudnative-pg "$module")
  manager=operator/manager_$(architecture)
  mkdir "$trees/operator"
  ln -s "$manager" "$trees/operator/manager"
  cmd_image "$trees/operator.tar" "ghcr.io/cloudnative-pg/cloudnative-pg:$version" --distroless --user 65532:65532 \
    --tree "$trees/operator" "$PROGRAMS/cloudnative-pg/bin/manager:/$manager" --entrypoint /manager
  load_everywhere "$trees"/*.tar

  require_go
  in_module cloudnative-pg mod download "$module"
  echo "$(in_module cloudnative-pg list -m -f '{{.Dir}}' "$module")/releases/cnpg-$version.yaml"
  load_postgresql
)
