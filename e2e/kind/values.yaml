logAgent: {enabled: true, tolerations: []}
# Small requests let all tenants of a run fit. `versions` stays unset, since the shipped catalogue is under test.
defaultClass:
  spec:
    controlPlane:
      resources:
        etcd: {requests: {cpu: 20m, memory: 64Mi}}
        apiServer: {requests: {cpu: 20m, memory: 64Mi}}
        controllerManager: {requests: {cpu: 20m, memory: 64Mi}}
        scheduler: {requests: {cpu: 20m, memory: 64Mi}}
