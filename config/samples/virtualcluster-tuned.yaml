# A tenant with the common settings, in the namespace from virtualcluster.yaml. docs/reference/api.md has the rest.
apiVersion: sublet.dev/v1alpha1
kind: VirtualCluster
metadata:
  name: tuned
  namespace: demo
spec:
  className: default
  version: 1.34.3
  controlPlane:
    storage:
      size: 5Gi
      storageClassName: standard
    resources:
      apiServer:
        requests: {cpu: 250m, memory: 512Mi}
        limits: {memory: 2Gi}
    nodeSelector: topology.kubernetes.io/zone in (a,b)
    featureGates:
      ImageVolume: true
  nodes:
    selector: "!node-role.kubernetes.io/control-plane"
    show: InUse
