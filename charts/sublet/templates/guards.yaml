# A mirror is all that guards a tenant's pods while the operator is down, and only a running syncer could put it back.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sublet-protect-mirrors
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {sublet.dev/component: workloads}
    objectSelector:
      matchExpressions: [{key: sublet.dev/namespace, operator: Exists}]
    resourceRules:
      - {apiGroups: [policy], apiVersions: [v1], resources: [poddisruptionbudgets], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: not-sublet
      expression: "!request.userInfo.username.startsWith('system:serviceaccount:{{ .Release.Namespace }}:')"
  validations:
    - expression: >-
        has(namespaceObject.metadata.deletionTimestamp) || object != null && object.spec == oldObject.spec
        && oldObject.metadata.labels.all(key, !key.startsWith('sublet.dev/')
        || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key])
      message: >-
        this mirrors a tenant's PodDisruptionBudget: change that one, or limit how long it may hold a drain with the
        class's drain.maxHoldSeconds
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sublet-protect-mirrors
spec:
  policyName: sublet-protect-mirrors
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sublet-explain-etcd-volumes
spec:
  failurePolicy: Ignore
  matchConstraints:
    objectSelector:
      matchLabels: {sublet.dev/component: control-plane}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumeclaims], operations: [DELETE]}
  matchConditions:
    - name: not-sublet-or-a-controller
      expression: >-
        !['{{ .Release.Namespace }}', 'kube-system'].exists(name,
        request.userInfo.username.startsWith('system:serviceaccount:' + name + ':'))
  validations:
    - expression: "oldObject.metadata.?annotations[?'sublet.dev/discard-data'].orValue('') == 'true'"
      message: >-
        this PVC holds a tenant's etcd. Its pod restarts, and unless two other members have the data, Sublet binds the
        same PV again. To give up the data, first annotate the PVC with sublet.dev/discard-data=true
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sublet-explain-etcd-volumes
spec:
  policyName: sublet-explain-etcd-volumes
  validationActions: [Warn]
