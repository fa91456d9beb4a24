apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet
rules:
  - apiGroups: [sublet.dev]
    resources: [virtualclusters, virtualclusters/status]
    verbs: [get, list, watch, patch]
  - apiGroups: [sublet.dev]
    resources: [virtualclusterclasses]
    verbs: [get, list, watch, create, patch]
  # What it makes for each tenant.
  - apiGroups: [""]
    resources: [configmaps, namespaces, persistentvolumeclaims, secrets, serviceaccounts, services]
    verbs: &keep [get, list, watch, create, patch, delete]
  - {apiGroups: [apps], resources: [daemonsets, deployments, statefulsets], verbs: *keep}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: *keep}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: *keep}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings, rolebindings], verbs: *keep}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [sublet-syncer, sublet-syncer-workloads]
    verbs: [bind]
  # Evictions, drains and write-back.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete, deletecollection]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [sublet]
    verbs: [get, patch]
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  # What it reads of the host.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
---
{{ include "sublet.bindOperator" (list $ "sublet") }}
