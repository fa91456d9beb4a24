apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-logins
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterlogins], verbs: [get, list, watch, delete]}
  - {apiGroups: [sublet.dev], resources: [virtualclusterlogins/status], verbs: [patch]}
---
{{ include "sublet.bindOperator" (list $ "sublet-logins") }}
---
# For logging in to every tenant of a namespace, by a RoleBinding there. It reads no Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-user
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusters], verbs: [get, list, watch, login]}
  - {apiGroups: [sublet.dev], resources: [virtualclusterlogins], verbs: [create, get]}
---
# The operator certifies whatever name a login has, so this policy is what makes it the author's own.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sublet-logins
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [sublet.dev], apiVersions: ["*"], resources: [virtualclusterlogins], operations: [CREATE, UPDATE]}
  validations:
    - expression: oldObject == null || object.spec == oldObject.spec
      message: a login cannot change
    - expression: >-
        oldObject != null || object.spec.username == request.userInfo.username
        && object.spec.?groups.orValue([]).all(group, group in request.userInfo.groups)
      message: a login must have its author's own name, and only groups of the author's
      reason: Forbidden
    - expression: >-
        oldObject != null || authorizer.group('sublet.dev').resource('virtualclusters').namespace(request.namespace)
        .name(object.spec.clusterName).check('login').allowed()
      messageExpression: >-
        'logging in needs the verb login on the VirtualCluster ' + object.spec.clusterName
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sublet-logins
spec:
  policyName: sublet-logins
  validationActions: [Deny]
