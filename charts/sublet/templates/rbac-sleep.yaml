apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-sleep
rules:
  # To send a sleeping tenant's traffic to the operator.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch, create, patch, delete]}
  # OpenShift requires this for an endpoint with an IP in the pod network.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices/restricted], verbs: [create]}
  # To wake a tenant for a change that Flux or Argo CD cannot apply to it.
  - {apiGroups: [kustomize.toolkit.fluxcd.io], resources: [kustomizations], verbs: [list, watch]}
  - {apiGroups: [helm.toolkit.fluxcd.io], resources: [helmreleases], verbs: [list, watch]}
  - apiGroups: [source.toolkit.fluxcd.io]
    resources: [buckets, gitrepositories, helmcharts, ocirepositories]
    verbs: [list, watch]
  - {apiGroups: [argoproj.io], resources: [applications], verbs: [list, watch]}
  # For tenants whose time to live is over.
  - {apiGroups: [sublet.dev], resources: [virtualclusters], verbs: [delete]}
---
{{ include "sublet.bindOperator" (list $ "sublet-sleep") }}
