# shellcheck shell=bash
# Fetches the programs that the host is made of.

# conda_install PREFIX ARGUMENT...
conda_install() {
  local prefix=$1 verb=create
  shift
  type -P micromamba >/dev/null || die "micromamba is missing, and is needed to fetch $* from conda-forge." \
    "It is a single program: follow 'Micromamba Installation' in the Mamba documentation, and put it on the PATH."
  [[ ! -d $prefix/conda-meta ]] || verb=install
  say "installing $* from conda-forge"
  micromamba "$verb" --yes --quiet --prefix "$prefix" --channel conda-forge "$@" >&2
}

install_from_conda() {
  local entry missing=()
  for entry in bin/kube-apiserver:kubernetes-server="$PACKAGED_VERSION" \
    bin/kubelet:kubernetes-node="$PACKAGED_VERSION" bin/kubectl:kubernetes-client="$PACKAGED_VERSION" \
    lib/cni/bridge:cni-plugins bin/helm:kubernetes-helm=4 bin/jq:jq bin/age:age \
    bin/shellcheck:shellcheck=0.11 bin/cargo-deny:cargo-deny=0.19; do
    [[ -x $TOOLS/${entry%%:*} ]] || missing+=("${entry#*:}")
  done
  ((${#missing[@]} == 0)) || conda_install "$TOOLS" "${missing[@]}"
}

require_apt() {
  type -P apt-get >/dev/null || die "apt-get is missing, and is needed to fetch $*. The local host is built for Debian."
}

# apt_install PROGRAM:PACKAGE...
apt_install() {
  local entry missing=()
  for entry in "$@"; do type -P "${entry%%:*}" >/dev/null || missing+=("${entry#*:}"); done
  ((${#missing[@]})) || return 0
  require_apt "${missing[@]}"
  say "installing ${missing[*]} from Debian"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_from_apt() {
  apt_install containerd:containerd runc:runc busybox:busybox-static iptables:iptables nft:nftables \
    conntrack:conntrack ipset:ipset setcap:libcap2-bin ip:iproute2 pkill:procps lua5.1:lua5.1 lua5.1:lua5.1
}

debian_mirror() {
  awk '$1 == "URIs:" || ($1 == "deb" && $2 !~ /^\[/) {print $2; exit}' \
    <(cat /etc/apt/sources.list.d/debian.sources /etc/apt/sources.list 2>/dev/null)
}

# unpack_from_debian_13 DIRECTORY PACKAGE...: takes the packages' programs, and leaves the machine's apt state alone.
unpack_from_debian_13() (
  local directory=$1 mirror package keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  shift
  require_apt "$@"
  mirror=$(debian_mirror)
  [[ -n $mirror && -f $keyring ]] || die "apt has no Debian source; put the programs of Debian 13's $* in $directory"
  say "installing $* from Debian 13"
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  chown _apt .
  mkdir -p lists/partial
  echo "deb [signed-by=$keyring] $mirror trixie main" >sources.list
  local apt=(apt-get -qq -o "Dir::Etc::sourcelist=$scratch/sources.list" -o Dir::Etc::sourceparts=/dev/null
    -o "Dir::State::lists=$scratch/lists" -o "Dir::Cache=$scratch")
  "${apt[@]}" update
  "${apt[@]}" download "$@"
  for package in *.deb; do dpkg -x "$package" .; done
  install -D --target-directory "$directory" usr/bin/*
)

# conda-forge's Prometheus has no promtool. Debian's would start a server if it were installed, so it is unpacked.
install_promtool() (
  require_apt promtool
  say "installing promtool from Debian"
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  chown _apt .
  apt-get update -qq
  # It has had a package of its own since Debian 13.
  apt-get -qq download promtool 2>/dev/null || apt-get -qq download prometheus
  dpkg -x ./*.deb .
  cp usr/bin/promtool "$TOOLS/bin/"
)

cmd_install() {
  require_root
  install_from_conda
  install_from_apt
  [[ -x $TOOLS/bin/promtool ]] || install_promtool
  build_programs kube-router
  install_csi
  install_minor "${1:-$PACKAGED_MINOR}"
}
