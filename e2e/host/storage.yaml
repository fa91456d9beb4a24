# The driver of e2e/programs/csi, and its classes.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: directory.sublet.test}
spec: {attachRequired: false, fsGroupPolicy: File}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: standard
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
provisioner: directory.sublet.test
volumeBindingMode: Immediate
allowVolumeExpansion: true
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: late}
provisioner: directory.sublet.test
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: standard
  annotations: {snapshot.storage.kubernetes.io/is-default-class: "true"}
driver: directory.sublet.test
deletionPolicy: Delete
