apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-backups
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterbackups], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [sublet.dev], resources: [virtualclusterbackups/status], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, delete]}
  # A restore marks the snapshots that it must not cause to be deleted.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [list, patch]}
  # A backup of volumes takes snapshots of its own, and reads what its Jobs report.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, create, delete]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
{{ include "sublet.bindOperator" (list $ "sublet-backups") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-backups-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterbackups], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-backups-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [sublet.dev], resources: [virtualclusterbackups], verbs: [create, update, patch, delete, deletecollection]}
