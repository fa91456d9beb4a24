{{- /* An upgrade with --reuse-values brings no new defaults. */ -}}
{{- $agent := .Values.logAgent | default dict -}}
{{- if $agent.enabled }}
# A namespace of its own, so that the operator's can stay restricted.
apiVersion: v1
kind: Namespace
metadata:
  name: sublet-log-agent
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sublet-log-agent, namespace: sublet-log-agent}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-log-agent
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sublet-log-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sublet-log-agent}
subjects:
  - {kind: ServiceAccount, name: sublet-log-agent, namespace: sublet-log-agent}
---
# Only the kubelet's probes reach the agent, and no policy applies to those.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: sublet-log-agent, namespace: sublet-log-agent}
spec: {podSelector: {}, policyTypes: [Ingress]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sublet-log-agent
  namespace: sublet-log-agent
  labels: {app.kubernetes.io/name: sublet, app.kubernetes.io/component: log-agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sublet, app.kubernetes.io/component: log-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $agent.maxUnavailable | default "10%" | toJson }}}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sublet
        app.kubernetes.io/component: log-agent
        {{- include "sublet.outsideMesh" . | nindent 8 }}
      annotations: {linkerd.io/inject: disabled}
    spec:
      serviceAccountName: sublet-log-agent
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with $agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ merge (dict) ($agent.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toJson }}
      tolerations: {{ dig "tolerations" (list (dict "operator" "Exists")) $agent | toJson }}
      containers:
        - name: agent
          image: {{ include "sublet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [log-agent, --log-level={{ .Values.operator.logLevel }}]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources: {{ $agent.resources | default dict | toJson }}
          # Kubernetes lets only a privileged container's mounts propagate to the node.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /readyz, port: 8080}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: 8080}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: logs, mountPath: /var/log/pods, readOnly: true}
            - {name: tenants, mountPath: /run/sublet/logs, mountPropagation: Bidirectional}
      volumes:
        - name: logs
          hostPath: {path: {{ $agent.podLogsDir | default "/var/log/pods" | quote }}, type: Directory}
        - name: tenants
          hostPath: {path: /run/sublet/logs, type: DirectoryOrCreate}
{{- end }}
