# Two tenants that wait for pull requests.
apiVersion: sublet.dev/v1alpha1
kind: VirtualClusterPool
metadata:
  name: ci
spec:
  size: 2
