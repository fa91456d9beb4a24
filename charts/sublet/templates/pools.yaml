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
---
# For a CI job, by a RoleBinding in the pool's namespace. Reading a claim's Secret is granted separately.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-claimer
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterclaims], verbs: [get, list, watch, create, patch, delete]}
---
# The operator creates a pool's tenants, so its author must be someone who could have.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sublet-pool-authors
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [sublet.dev], apiVersions: ["*"], resources: [virtualclusterpools], operations: [CREATE, UPDATE]}
  validations:
    - expression: >-
        oldObject != null && object.spec.?template == oldObject.spec.?template
        || authorizer.group('sublet.dev').resource('virtualclusters').namespace(request.namespace).check('create').allowed()
      message: writing a pool's template needs the right to create VirtualClusters in its namespace
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sublet-pool-authors
spec:
  policyName: sublet-pool-authors
  validationActions: [Deny]
