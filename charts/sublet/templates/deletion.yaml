# For deletionPolicy Retain: the operator sets the reclaim policy of etcd's PV, and frees it for a new PVC.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-retention
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, patch]}
---
{{ include "sublet.bindOperator" (list $ "sublet-retention") }}
---
# For deletionProtection. The host's API server evaluates these policies, so they work while the operator is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sublet-protect-virtualclusters
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [sublet.dev], apiVersions: ["*"], resources: [virtualclusters], operations: [DELETE]}
  variables:
    # The operator copies this from the class.
    - name: imposed
      expression: oldObject.?status.?offer.?settings.?deletionProtection.orValue('')
  validations:
    # The deletion of its namespace has been judged already.
    - expression: >-
        variables.imposed != 'Required' || has(namespaceObject.metadata.deletionTimestamp)
        || authorizer.group('sublet.dev').resource('virtualclusterclasses').check('update').allowed()
      message: its class requires deletion protection, so only someone who may update classes can delete it
      reason: Forbidden
    - expression: "!oldObject.?spec.?deletionProtection.orValue(variables.imposed != '')"
      message: this VirtualCluster is protected; set its spec.deletionProtection to false first
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sublet-protect-virtualclusters
spec:
  policyName: sublet-protect-virtualclusters
  validationActions: [Deny]
---
# Deleting a namespace would delete etcd's PVC, even though the VirtualCluster stayed.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sublet-protect-namespaces
spec:
  # Nothing that is wrong with Sublet may keep the host's other namespaces from being deleted.
  failurePolicy: Ignore
  paramKind: {apiVersion: sublet.dev/v1alpha1, kind: VirtualCluster}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [DELETE]}
  variables:
    - name: imposed
      expression: "params == null ? '' : params.?status.?offer.?settings.?deletionProtection.orValue('')"
  validations:
    - expression: >-
        variables.imposed != 'Required'
        || authorizer.group('sublet.dev').resource('virtualclusterclasses').check('update').allowed()
      messageExpression: >-
        'the class of the VirtualCluster ' + params.metadata.name + ' in it requires deletion protection'
      reason: Forbidden
    - expression: "params == null || !params.?spec.?deletionProtection.orValue(variables.imposed != '')"
      messageExpression: >-
        'the VirtualCluster ' + params.metadata.name + ' in it is protected; set its spec.deletionProtection to false first'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sublet-protect-namespaces
spec:
  policyName: sublet-protect-namespaces
  # Every VirtualCluster in the namespace that is to be deleted.
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
