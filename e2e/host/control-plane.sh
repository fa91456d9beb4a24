# shellcheck shell=bash
# The host's control plane, and the network that joins it to the nodes.

create_lan() {
  ip netns add "$NAME"
  # Without an address of its own a bridge borrows a port's, which would change when that node stops.
  ip -n "$NAME" link add lan address 02:00:00:00:00:01 type bridge
  ip -n "$NAME" addr add "$GATEWAY/24" dev lan
  ip -n "$NAME" addr add "$PUBLIC_ADDRESS/32" dev lo
  ip -n "$NAME" link set lo up
  ip -n "$NAME" link set lan up
  # These belong to the network namespace, not to the machine.
  on_lan sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=0 \
    net.ipv4.conf.{all,lan}.send_redirects=0
}

# The nodes' resolver. As a cloud's does, it has a private address. It knows one name, and forwards nothing.
start_resolver() {
  cat >"$STATE/Corefile" <<TEXT
.:53 {
  bind $GATEWAY
  template IN A outside.test {
    match ^outside[.]test[.]$
    answer "{{ .Name }} 60 IN A $PUBLIC_ADDRESS"
    fallthrough
  }
  template ANY ANY outside.test {
    match ^outside[.]test[.]$
    fallthrough
  }
  template ANY ANY {
    rcode NXDOMAIN
  }
}
TEXT
  spawn resolver "$NAME" "$PROGRAMS/coredns-${COREDNS[$MINOR]}/bin/coredns" -conf "$STATE/Corefile"
}

start_control_plane() {
  local pki=$STATE/pki
  local common=(--cert-dir "$pki" --apiserver-advertise-address "$GATEWAY"
    --kubernetes-version "v$(kubernetes_version "$MINOR")")
  local client=(--kubeconfig "$ADMIN_CONFIG" --leader-elect=false --kube-api-qps 500 --kube-api-burst 1000)
  # Gang scheduling is beta in 1.37, and off by default.
  local gangs=()
  if [[ $MINOR == 1.37 ]]; then
    client+=(--feature-gates GenericWorkload=true)
    gangs=(--feature-gates GenericWorkload=true --runtime-config scheduling.k8s.io/v1beta1=true)
  fi
  spawn etcd "$NAME" etcd --data-dir "$STATE/etcd" --unsafe-no-fsync --log-level warn
  on_lan kubeadm init phase certs all "${common[@]}" >/dev/null
  on_lan kubeadm init phase kubeconfig super-admin "${common[@]}" --kubeconfig-dir "$STATE" >/dev/null
  mv "$STATE/super-admin.conf" "$ADMIN_CONFIG"

  spawn apiserver "$NAME" kube-apiserver --etcd-servers http://127.0.0.1:2379 "${gangs[@]}" \
    --advertise-address "$GATEWAY" --service-cluster-ip-range "$SERVICE_RANGE" --allow-privileged \
    --authorization-mode Node,RBAC --client-ca-file "$pki/ca.crt" \
    --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" \
    --kubelet-client-certificate "$pki/apiserver-kubelet-client.crt" \
    --kubelet-client-key "$pki/apiserver-kubelet-client.key" --kubelet-preferred-address-types InternalIP \
    --proxy-client-cert-file "$pki/front-proxy-client.crt" --proxy-client-key-file "$pki/front-proxy-client.key" \
    --requestheader-client-ca-file "$pki/front-proxy-ca.crt" --requestheader-allowed-names front-proxy-client \
    --requestheader-username-headers X-Remote-User --requestheader-group-headers X-Remote-Group \
    --requestheader-extra-headers-prefix X-Remote-Extra- \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file "$pki/sa.pub" --service-account-signing-key-file "$pki/sa.key" \
    --enable-aggregator-routing --enable-admission-plugins OwnerReferencesPermissionEnforcement
  retry 120 on_lan kubectl get --raw /readyz
  spawn controller-manager "$NAME" kube-controller-manager "${client[@]}" \
    --root-ca-file "$pki/ca.crt" --service-account-private-key-file "$pki/sa.key" \
    --node-monitor-grace-period 20s --flex-volume-plugin-dir "$STATE/flex"
  spawn scheduler "$NAME" kube-scheduler "${client[@]}"
  on_lan kubectl create clusterrolebinding apiserver-to-kubelet \
    --clusterrole system:kubelet-api-admin --user kube-apiserver-kubelet-client >/dev/null
}

# The recorded process only holds the PID namespace. The API server is its one child.
signal_api() {
  local parent
  parent=$(recorded_pid apiserver) && pkill "-$1" --parent "$parent"
}

# It thaws the API server itself, so that none stays frozen when the caller dies.
cmd_freeze-api() {
  (($# == 1)) || usage
  [[ $1 =~ ^([1-9]|[1-5][0-9]|60)$ ]] || die "a freeze lasts from 1 to 60 seconds, not '$1'"
  require_up
  trap 'signal_api CONT' EXIT
  signal_api STOP
  sleep "$1"
}

control_plane_running() {
  running etcd && running apiserver && running controller-manager && running scheduler && running resolver
}
