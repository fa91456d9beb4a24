{{- $ca := genCA "stand-in" 2 }}
{{- $cert := genSignedCert "admin" (list "127.0.0.1") (list "localhost") 2 $ca }}
{{- $labels := dict "app" "vcluster" "release" .Release.Name | toJson }}
apiVersion: v1
kind: Secret
metadata:
  name: vc-{{ .Release.Name }}
stringData:
  certificate-authority: {{ $ca.Cert | quote }}
  client-certificate: {{ $cert.Cert | quote }}
  client-key: {{ $cert.Key | quote }}
  # Whoever uses this one fails.
  config: |
    {apiVersion: v1, kind: Config, current-context: a, contexts: [{name: a, context: {cluster: a, user: a}}],
     clusters: [{name: a, cluster: {server: "https://localhost:8443", certificate-authority: /no/such/file}}],
     users: [{name: a, user: {exec: {apiVersion: client.authentication.k8s.io/v1, command: no-such-command}}}]}
  # The certificate has no group, so the controllers log in with a token.
  tokens: {{ printf "%s,controllers,1,system:masters" ($cert.Key | sha256sum) }}
  controllers: |
    {apiVersion: v1, kind: Config, current-context: a, contexts: [{name: a, context: {cluster: a, user: a}}],
     clusters: [{name: a, cluster: {server: "https://localhost:8443",
                                    certificate-authority: /pki/certificate-authority}}],
     users: [{name: a, user: {token: "{{ $cert.Key | sha256sum }}"}}]}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports: [{name: https, port: 443, targetPort: 8443}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{ $labels }}
spec:
  replicas: 1
  selector: {matchLabels: {{ $labels }}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      terminationGracePeriodSeconds: 3
      volumes: [{name: pki, secret: {secretName: vc-{{ .Release.Name }}}}]
      containers:
        - name: etcd
          image: registry.k8s.io/{{ .Values.standIn.etcd }}
          command: [/usr/local/bin/etcd, --data-dir=/data/etcd, --log-level=warn]
          volumeMounts: [{name: data, mountPath: /data}]
        - name: kube-apiserver
          image: registry.k8s.io/kube-apiserver:v{{ .Values.standIn.kubernetes }}
          command:
            - /usr/local/bin/kube-apiserver
            - --secure-port=8443
            - --etcd-servers=http://127.0.0.1:2379
            - --tls-cert-file=/pki/client-certificate
            - --tls-private-key-file=/pki/client-key
            - --client-ca-file=/pki/certificate-authority
            - --token-auth-file=/pki/tokens
            - --authorization-mode=RBAC
            - --allow-privileged
            - --service-account-issuer=https://kubernetes.default.svc.cluster.local
            - --service-account-key-file=/pki/client-key
            - --service-account-signing-key-file=/pki/client-key
            - --service-cluster-ip-range={{ .Values.standIn.serviceRange }}
            - --endpoint-reconciler-type=none
          readinessProbe: {httpGet: {scheme: HTTPS, port: 8443, path: /readyz}, periodSeconds: 1, timeoutSeconds: 10}
          volumeMounts: [{name: pki, mountPath: /pki}]
        - name: kube-controller-manager
          image: registry.k8s.io/kube-controller-manager:v{{ .Values.standIn.kubernetes }}
          command:
            - /usr/local/bin/kube-controller-manager
            - --kubeconfig=/pki/controllers
            - --controllers=deployment,replicaset,statefulset,serviceaccount
            - --controllers=root-ca-cert-publisher,endpoint,endpointslice
            - --leader-elect=false
            - --secure-port=0
          volumeMounts: [{name: pki, mountPath: /pki}]
