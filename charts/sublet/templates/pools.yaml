apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-pools
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterpools], verbs: [get, list, watch]}
  - {apiGroups: [sublet.dev], resources: [virtualclusterclaims], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [sublet.dev], resources: [virtualclusterpools/status, virtualclusterclaims/status], verbs: [patch]}
  - {apiGroups: [sublet.dev], resources: [virtualclusters], verbs: [create, delete]}
---
{{ include "sublet.bindOperator" (list $ "sublet-pools") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-pools-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterpools, virtualclusterclaims], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-pools-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [sublet.dev]
    resources: [virtualclusterpools, virtualclusterclaims]
    verbs: [create, update, patch, delete, deletecollection]
