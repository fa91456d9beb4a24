# For the PVs that a class offers, that a tenant has retained, or that stand for a tenant's own. No syncer can write one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-volumes
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
---
{{ include "sublet.bindOperator" (list $ "sublet-volumes") }}
