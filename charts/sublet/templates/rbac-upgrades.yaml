# The snapshot before a Kubernetes upgrade is taken by an ephemeral container in the control plane's pod. A class's
# status says how the upgrade of its tenants is going.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-upgrades
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterclasses/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/ephemeralcontainers], verbs: [patch]}
---
{{ include "sublet.bindOperator" (list $ "sublet-upgrades") }}
