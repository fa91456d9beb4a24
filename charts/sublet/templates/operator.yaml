{{- /* An upgrade with --reuse-values brings no new defaults. */ -}}
{{- $ports := merge (dict) (.Values.operator.ports | default dict) (dict "webhook" 9443 "metrics" 8080) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sublet.metadata" . | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sublet.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "sublet.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sublet.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "sublet.selector" . | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sublet.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  {{- if .Values.operator.hostNetwork }}
  # Only one replica on a node can bind the ports.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "sublet.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sublet.selector" . | nindent 8 }}
        {{- include "sublet.outsideMesh" . | nindent 8 }}
      annotations: {linkerd.io/inject: disabled}
    spec:
      {{- if .Values.operator.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      serviceAccountName: sublet
      enableServiceLinks: false
      {{- include "sublet.podAccess" . | nindent 6 }}
      {{- with .Values.operator.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "sublet.nodeSelector" . | nindent 6 }}
      {{- with .Values.operator.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "sublet.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "sublet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - {{ printf "--image=%s" (include "sublet.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --log-level={{ .Values.operator.logLevel }}
            - --webhook-port={{ int $ports.webhook }}
            - --metrics-port={{ int $ports.metrics }}
            {{- if .Values.operator.hostNetwork }}
            - --host-network
            {{- end }}
            {{- if (.Values.logAgent).enabled }}
            - --log-agent
            {{- end }}
            {{- if .Values.operator.kubeletInsecureTLS }}
            - --kubelet-insecure-tls
            {{- end }}
            {{- range .Values.image.pullSecrets }}
            - {{ printf "--image-pull-secret=%s" . | quote }}
            {{- end }}
            {{- with .Values.runAsUser }}
            - --run-as-user={{ int64 . }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            {{- if .Values.defaultClass.create }}
            - name: SUBLET_DEFAULT_CLASS
              value: {{ toJson .Values.defaultClass.spec | replace "$" "$$" | quote }}
            {{- end }}
          ports:
            - {name: webhook, containerPort: {{ int $ports.webhook }}}
            - {name: metrics, containerPort: {{ int $ports.metrics }}}
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
