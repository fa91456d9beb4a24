# shellcheck shell=bash disable=SC2153
# Upstream's conformance suite, and stand-ins for the images that it runs. Unlike those of stand-ins.sh, each has only
# what the tests need of its Dockerfile under kubernetes/kubernetes: test/images.

# script FILE COMMAND: runs COMMAND until SIGTERM, which a container's first process would otherwise ignore.
script() {
  mkdir -p "${1%/*}"
  printf '#!/bin/sh\ntrap "exit 0" TERM INT\n%s &\nwait\n' "$2" >"$1"
  chmod +x "$1"
}

# conformance_trees DIRECTORY SOURCE BIN: the files of each image, other than programs that need libraries.
conformance_trees() {
  local agnhost=$1/agnhost images=$2/test/images
  mkdir -p "$1/dns/etc" "$agnhost"/{etc,uploads} "$1/nautilus"
  echo 'hosts: files dns' | tee "$1/dns/etc/nsswitch.conf" >"$agnhost/etc/nsswitch.conf"
  install --mode 644 "$images"/agnhost/porter/localhost.{crt,key} "$agnhost"
  ln -s agnhost "$agnhost/agnhost-2"
  printf '%s\n' root:x:0:0::/:/bin/sh user-defined-in-image:x:1000:1000::/:/bin/sh >"$agnhost/etc/passwd"
  printf '%s\n' root:x:0: user-defined-in-image:x:1000: group-defined-in-image:x:50000:user-defined-in-image \
    >"$agnhost/etc/group"
  install --mode 644 "$images"/nautilus/html/* "$1/nautilus"
  install -D --mode 6755 "$3/nonewprivs" "$1/nonewprivs/usr/local/bin/nnp"
  script "$1/pause/pause" 'sleep 2147483647'
  script "$1/web/serve" 'httpd -f -h /usr/local/apache2/htdocs'
  mkdir -p "$1/web/usr/local/apache2/htdocs"
  echo '<html><body><h1>It works!</h1></body></html>' >"$1/web/usr/local/apache2/htdocs/index.html"
}

# conformance_image REF TREES BIN: prints the options of `image` for one of the suite's images, or nothing.
conformance_image() {
  local name=${1##*/} program tools=()
  # Debian's busybox would run its own nc and ip, whatever the PATH has.
  for program in bash:bash bash:sh curl:curl nc.openbsd:nc ip:ip ss:ss dig:dig getent:getent; do
    tools+=("$(type -P "${program%:*}"):/bin/${program#*:}")
  done
  local agnhost=("${tools[@]}" --busybox --tree "$2/agnhost" "$3/agnhost:/agnhost" --entrypoint /agnhost)
  case ${name%:*} in
    agnhost) [[ $1 != */e2e-test-images/* ]] || printf '%s\n' "${agnhost[@]}" --command pause ;;
    nautilus) printf '%s\n' "${agnhost[@]}" --tree "$2/nautilus" --command test-webserver ;;
    jessie-dnsutils | glibc-dns-testing) printf '%s\n' "${tools[@]}" --busybox --tree "$2/dns" ;;
    # Debian's build of busybox drops variables with a dash in their names.
    busybox) printf '%s\n' --busybox --distroless "$BASH:/usr/local/bin/sh" ;;
    httpd | nginx) printf '%s\n' --busybox --tree "$2/web" --command /serve ;;
    pause) printf '%s\n' --busybox --tree "$2/pause" --entrypoint /pause --user 65535:65535 ;;
    nonewprivs) printf '%s\n' --tree "$2/nonewprivs" --command nnp ;;
    etcd) printf '%s\n' "$PROGRAMS/etcd-${ETCD[$MINOR]}/bin/etcd:/usr/local/bin/etcd" ;;
    sample-apiserver) printf '%s\n' "$PROGRAMS/sample-apiserver/bin/sample-apiserver:/sample-apiserver" \
      --entrypoint /sample-apiserver ;;
  esac
}

cmd_load-conformance() (
  local suite=conformance-$MINOR busybox=$PROGRAMS/busybox-1.37/bin archives=() options reference
  local bin=$PROGRAMS/$suite/bin
  require_up
  [[ -d $MODULES/$suite ]] || die "e2e/programs has no conformance suite for Kubernetes $MINOR"
  apt_install curl:curl nc.openbsd:netcat-openbsd dig:bind9-dnsutils
  build_programs "$suite" sample-apiserver
  # The version that the tag of upstream's image names.
  [[ -x $busybox/busybox ]] || unpack_from_debian_13 "$busybox" busybox-static
  PATH=$busybox:$PATH
  trees=$(mktemp -d)
  trap 'rm -rf "$trees"' EXIT
  require_go
  in_module "$suite" mod download k8s.io/kubernetes
  conformance_trees "$trees" "$(in_module "$suite" list -m -f '{{.Dir}}' k8s.io/kubernetes)" "$bin"
  for reference in $("$bin/e2e.test" --list-images); do
    mapfile -t options < <(conformance_image "$reference" "$trees" "$bin")
    ((${#options[@]})) || continue
    archives+=("$trees/${#archives[@]}.tar")
    cmd_image "${archives[-1]}" "$reference" "${options[@]}"
  done
  load_everywhere "${archives[@]}"
  [[ $MINOR == 1.34 ]] || on_lan kubectl apply -f "$HERE/conformance.yaml" >/dev/null
  echo "$bin"
)
