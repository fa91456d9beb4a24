# One of each object that a syncer reads. Those of the tenant's that have no namespace here are in `shop`.
tenant:
  - {kind: Namespace, metadata: {name: shop, namespace: "", labels: {team: a}}}
  - {kind: Namespace, metadata: {name: default, namespace: ""}}
  - {kind: ServiceAccount, metadata: {name: web, annotations: {sublet.dev/cloud-identity: "true"}}}
  - {kind: ConfigMap, metadata: {name: web}, data: {a: b}}
  - {kind: Secret, metadata: {name: web}, type: Opaque, data: {a: Yg==}}
  - kind: Node
    metadata: {name: own, namespace: "", labels: {pool: own}}
    spec: {taints: [{key: own, effect: NoSchedule}]}
  - kind: Pod
    metadata:
      name: web
      labels: {app: web}
      annotations: {note: x}
      ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web, uid: set, controller: true}]
    spec:
      schedulerName: default-scheduler
      serviceAccountName: web
      hostname: web
      subdomain: web
      dnsPolicy: ClusterFirst
      dnsConfig: {options: [{name: ndots, value: "2"}], searches: [a.test]}
      enableServiceLinks: true
      terminationGracePeriodSeconds: 30
      activeDeadlineSeconds: 600
      hostAliases: [{ip: 192.0.2.1, hostnames: [a]}]
      imagePullSecrets: [{name: web}]
      readinessGates: [{conditionType: example.com/gate}]
      tolerations: [{key: spot, operator: Exists, tolerationSeconds: 5}]
      nodeSelector: {pool: a}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: web}}, matchLabelKeys: [app]}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: [a]}]}]
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 1, preference: {matchFields: [{key: metadata.name, operator: In, values: [node1]}]}}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: zone, labelSelector: {matchLabels: {app: web}}, namespaceSelector: {}, namespaces: [shop]}
      initContainers: [{name: first, image: app}]
      containers:
        - name: main
          image: app:1
          command: [sh, $(A)]
          ports: [{name: http, containerPort: 80}]
          resources: {requests: {cpu: 100m}, limits: {memory: 1Gi}}
          envFrom: [{configMapRef: {name: web}}]
          env:
            - {name: A, valueFrom: {fieldRef: {fieldPath: "metadata.labels['app']"}}}
            - {name: B, valueFrom: {secretKeyRef: {name: web, key: a}}}
          volumeMounts: [{name: token, mountPath: /token}]
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: data}}
        - {name: about, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}
        - name: token
          projected: {sources: [{serviceAccountToken: {path: token, expirationSeconds: 3607}}, {configMap: {name: web}}]}
    status: {phase: Pending, qosClass: Burstable}
  - kind: Service
    metadata: {name: web}
    spec:
      type: LoadBalancer
      clusterIP: 10.96.0.80
      clusterIPs: [10.96.0.80]
      ipFamilies: [IPv4]
      selector: {app: web}
      externalTrafficPolicy: Local
      ports: [{name: http, port: 80, protocol: TCP, targetPort: http, nodePort: 30080}]
  - {kind: Service, metadata: {name: legacy}, spec: {type: ClusterIP, clusterIP: 10.96.0.81, ports: [{port: 80}]}}
  - kind: EndpointSlice
    metadata: {name: legacy, labels: {kubernetes.io/service-name: legacy}}
    addressType: IPv4
    endpoints: [{addresses: [192.0.2.7], conditions: {ready: true}}]
    ports: [{port: 80}]
  - kind: PersistentVolumeClaim
    metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      storageClassName: fast
      resources: {requests: {storage: 1Gi}}
      dataSource: {kind: PersistentVolumeClaim, name: other}
  - kind: PodDisruptionBudget
    metadata: {name: web}
    spec: {maxUnavailable: 1, selector: {matchLabels: {app: web}}}
    status: {observedGeneration: 1, disruptionsAllowed: 1, expectedPods: 2, desiredHealthy: 1, currentHealthy: 2}
  - kind: Ingress
    metadata: {name: web, annotations: {nginx.ingress.kubernetes.io/rewrite-target: /}}
    spec:
      ingressClassName: nginx
      tls: [{hosts: [a.test], secretName: web}]
      rules: [{host: a.test, http: {paths: [{path: /, backend: {service: {name: web, port: {number: 80}}}}]}}]
  - kind: NetworkPolicy
    metadata: {name: web}
    spec:
      podSelector: {}
      policyTypes: [Ingress, Egress]
      ingress: [{ports: [{port: 80, endPort: 90}], from: [{namespaceSelector: {matchLabels: {team: a}}}]}]
      egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [192.0.2.0/24]}}]}]
  - &route
    kind: HTTPRoute
    metadata: {name: web}
    spec:
      hostnames: [a.test]
      parentRefs: [{namespace: edge, name: public}]
      rules:
        - backendRefs: [{name: web, port: 80}, {name: kubernetes, namespace: default}]
          filters: [{type: RequestMirror, requestMirror: {backendRef: {name: web}}}]
  - {<<: *route, kind: GRPCRoute}
  - {<<: *route, kind: TLSRoute}
  - kind: ReferenceGrant
    metadata: {name: routes, namespace: default}
    spec:
      from: [{kind: HTTPRoute, namespace: shop}, {kind: GRPCRoute, namespace: shop}, {kind: TLSRoute, namespace: shop}]
      to: [{kind: Service}]
  - kind: ResourceClaim
    metadata: {name: gpu}
    spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu.example.com}}]}}
  - {kind: PodGroup, metadata: {name: gang}, spec: {schedulingPolicy: {gang: {minCount: 2}}}}
  - {kind: VolumeSnapshot, metadata: {name: data}, spec: {source: {persistentVolumeClaimName: data}}}
  - {kind: Car, metadata: {name: van}, spec: {keys: [{name: web}], papers: papers, drivers: {}, plates: [x.a.test]}}
host:
  - kind: Node
    metadata: {name: node1, labels: {pool: a, topology.kubernetes.io/zone: a}}
    spec: {podCIDR: 10.244.0.0/24, taints: [{key: spot, effect: NoSchedule}]}
    status:
      addresses: [{type: InternalIP, address: 10.0.0.1}]
      conditions: [{type: Ready, status: "True", lastTransitionTime: "2027-01-01T00:00:00Z"}]
  - {kind: StorageClass, metadata: {name: fast}, provisioner: example.com/disk}
  - {kind: IngressClass, metadata: {name: nginx}, spec: {controller: k8s.io/ingress-nginx}}
  - {kind: RuntimeClass, metadata: {name: sandbox}, handler: runsc}
  - {kind: DeviceClass, metadata: {name: gpu.example.com}, spec: {selectors: [{cel: {expression: "true"}}]}}
  - {kind: ResourceSlice, metadata: {name: gpus}, spec: {driver: gpu.example.com, allNodes: true, devices: [{name: a}]}}
  - {kind: ServiceCIDR, metadata: {name: more}, spec: {cidrs: [10.96.0.0/12]}}
  - {kind: VolumeSnapshotClass, metadata: {name: fast}, driver: example.com/disk, deletionPolicy: Delete}
  - {kind: APIService, metadata: {name: v1beta1.metrics.k8s.io}}
  - &crd
    kind: CustomResourceDefinition
    metadata: {name: volumesnapshots.snapshot.storage.k8s.io}
    spec: {versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}
    status: {conditions: [{type: Established, status: "True"}]}
  - {<<: *crd, metadata: {name: httproutes.gateway.networking.k8s.io}}
  - {<<: *crd, metadata: {name: grpcroutes.gateway.networking.k8s.io}}
  - {<<: *crd, metadata: {name: tlsroutes.gateway.networking.k8s.io}}
  - {<<: *crd, metadata: {name: cars.example.com}}
  - {<<: *crd, metadata: {name: roads.example.com}}
# What the host then makes of each kind of copy, and the tenant of a CRD.
outcomes:
  CustomResourceDefinition:
    status: {conditions: [{type: Established, status: "True"}]}
  Service:
    spec: {clusterIP: 10.96.0.53}
    status: {loadBalancer: {ingress: [{ip: 192.0.2.9}]}}
  PersistentVolumeClaim:
    spec: {volumeName: pv1}
    status: {phase: Bound, capacity: {storage: 1Gi}, conditions: [{type: Resizing, status: "True"}]}
  Pod:
    spec: {nodeName: node1}
    status:
      phase: Running
      observedGeneration: 1
      startTime: "2027-01-01T00:00:00Z"
      podIPs: [{ip: 10.244.0.5}]
      conditions: [{type: Ready, status: "True", observedGeneration: 1}, {type: PodScheduled, status: "True"}]
      initContainerStatuses: [{name: first, state: {terminated: {exitCode: 0}}}]
      containerStatuses: [{name: main, ready: true, restartCount: 1, state: {running: {startedAt: "2027-01-01T00:00:00Z"}}}]
  HTTPRoute:
    status: {parents: [{parentRef: {namespace: edge, name: public}, conditions: [{type: Accepted, observedGeneration: 1}]}]}
  Car:
    status: {observedGeneration: 1}
