# What every syncer reads of the host as a whole.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-syncer
rules:
  - {apiGroups: [""], resources: [nodes], verbs: &read [get, list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: *read}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: *read}
  - {apiGroups: [metrics.k8s.io], resources: [nodes], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [ingressclasses, servicecidrs], verbs: *read}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: *read}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices], verbs: *read}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: *read}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: *read}
---
# Bound in a syncer's own workload namespace, the only place where it can write.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-syncer-workloads
rules:
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims, pods, secrets, services]
    verbs: &keep [get, list, watch, create, patch, delete]
  - {apiGroups: [""], resources: [pods/ephemeralcontainers, pods/resize, pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/attach, pods/exec, pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [sublet-syncer], verbs: [get, update]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: *keep}
  # OpenShift requires this for an endpoint with an IP in the pod network.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices/restricted], verbs: [create]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [grpcroutes, httproutes, tlsroutes], verbs: *keep}
  - {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses, networkpolicies], verbs: *keep}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: *keep}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: *keep}
  - {apiGroups: [scheduling.k8s.io], resources: [podgroups], verbs: *keep}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: *keep}
