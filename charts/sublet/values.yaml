# One image runs the operator and the syncers.
image:
  repository: ghcr.io/sublet-dev/sublet
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# The user that all of Sublet's pods run as. Set it to null where the host assigns one, as OpenShift does.
runAsUser: 65532

operator:
  # Every replica serves the webhooks, and the leader reconciles.
  replicas: 2
  logLevel: info
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 1Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # For hosts whose API server cannot reach pods, such as EKS with an overlay network. The ports must then be free on
  # the nodes.
  hostNetwork: false
  ports: {webhook: 9443, metrics: 8080}
  # For hosts whose kubelets have self-signed certificates, as kubeadm's do by default. Tenants there get no container
  # metrics without it.
  kubeletInsecureTLS: false

# A privileged DaemonSet in the namespace sublet-log-agent, for classes with `workloads.containerLogs`. It needs the
# pull Secrets there too. docs/tenants/logs.md has the rest.
logAgent:
  enabled: false
  # As in the kubelets' configuration.
  podLogsDir: /var/log/pods
  resources:
    requests: {cpu: 5m, memory: 32Mi}
    limits: {memory: 256Mi}
  priorityClassName: ""
  # It must run wherever tenants' log shippers do.
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  maxUnavailable: 10%

# The VirtualClusterClass `default`. The operator manages the fields given here, and leaves others to you.
defaultClass:
  create: true
  spec:
    namespaceSelector: {}
    # The host taints and PriorityClasses that a tenant may ask for its control plane.
    controlPlane:
      allowedTaints: []
      allowedPriorityClasses: []

# For the Prometheus Operator and Grafana. docs/admins/monitoring.md has the rest.
monitoring:
  # PodMonitors for the operator, the syncers and tenants' etcd.
  monitors:
    create: false
    # The labels by which your Prometheus selects monitors, such as {release: kube-prometheus-stack}.
    labels: {}
    interval: 30s
    apiServers:
      # A TLS Secret in the release's namespace, whose certificate the classes have in
      # `monitoring.clientCertificates`. With it, tenants' API servers are scraped too.
      secretName: ""
      # A regular expression for the metrics to keep. Each API server has many thousands of series.
      keep: apiserver_(request_total|current_inflight_requests|storage_objects)|process_(cpu_seconds_total|resident_memory_bytes)
  # A PrometheusRule with the alerts of monitoring/rules.yaml.
  rules:
    create: false
    labels: {}
  # A ConfigMap with monitoring/dashboard.json, labelled for Grafana's sidecar.
  dashboard:
    create: false
    labels: {grafana_dashboard: "1"}
