# The local host has no registry, so a pod of the suite that asks for a pull gets the image that is on its node.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata: {name: without-a-registry}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: runs-agnhost
      expression: object.spec.containers.exists(one, one.image.contains('/agnhost:') && one.imagePullPolicy == 'Always')
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{spec: Object.spec{containers: object.spec.containers.map(one, Object.spec.containers{
          name: one.name, imagePullPolicy: one.imagePullPolicy == 'Always' ? 'IfNotPresent' : one.imagePullPolicy})}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata: {name: without-a-registry}
spec: {policyName: without-a-registry}
