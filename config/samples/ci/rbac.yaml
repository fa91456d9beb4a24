# All that test-in-tenant.sh needs. RBAC cannot match the start of a name, so the job can read any Secret of this
# namespace whose name it knows: keep the namespace for one pool, whose jobs may trust each other.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ci
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ci
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterclaims], verbs: [create, get, list, watch, delete]}
  - {apiGroups: [sublet.dev], resources: [virtualclusters], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  # To reach the tenant's API through the host's.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ci
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ci}
subjects:
  - {kind: ServiceAccount, name: ci}
