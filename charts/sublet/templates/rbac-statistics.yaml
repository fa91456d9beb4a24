# The operator reads kubelets as this ServiceAccount, so that no node sees the operator's own token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sublet-kubelet-reader
  namespace: {{ .Release.Namespace }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-kubelet-reader
rules:
  - {apiGroups: [""], resources: [nodes/metrics, nodes/stats], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sublet-kubelet-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sublet-kubelet-reader}
subjects:
  - {kind: ServiceAccount, name: sublet-kubelet-reader, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sublet-kubelet-reader
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [sublet-kubelet-reader], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sublet-kubelet-reader
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sublet-kubelet-reader}
subjects:
  - {kind: ServiceAccount, name: sublet, namespace: {{ .Release.Namespace }}}
