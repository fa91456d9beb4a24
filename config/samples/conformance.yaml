# The class under which a tenant with an empty spec is tested with upstream's conformance suite. Some of those tests
# run privileged pods, or pods on the node's network. Such a pod can take over its node, so grant this to trusted teams.
apiVersion: sublet.dev/v1alpha1
kind: VirtualClusterClass
metadata:
  name: conformance
spec:
  namespaceSelector: example.com/trusted=true
  podSecurity: privileged
