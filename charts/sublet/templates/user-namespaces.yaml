# The syncer sets the field. This also stops a pod from which the host would drop it, as with its feature gate off.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sublet-user-namespaces
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {sublet.dev/user-namespaces: forced}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: a-syncer-or-plugin
      expression: "request.userInfo.username.startsWith('system:serviceaccount:{{ .Release.Namespace }}:')"
  validations:
    - expression: "!object.spec.?hostUsers.orValue(true)"
      message: >-
        the VirtualClusterClass forces user namespaces, so a pod needs spec.hostUsers=false, and the host the feature
        gate UserNamespacesSupport
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sublet-user-namespaces
spec:
  policyName: sublet-user-namespaces
  validationActions: [Deny]
