apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-sleep
rules:
  # To send a sleeping tenant's traffic to the operator.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch, create, patch, delete]}
  # OpenShift requires this for an endpoint with an IP in the pod network.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices/restricted], verbs: [create]}
  # For tenants whose time to live is over.
  - {apiGroups: [sublet.dev], resources: [virtualclusters], verbs: [delete]}
---
{{ include "sublet.bindOperator" (list $ "sublet-sleep") }}
