# The rows of parallel/differential/writes.rs. Each is created on the host and in a tenant, and then edited in both.
#
#   object    Its fields. A pod's are merged into one that fits no node, unless the row is `running`
#   edits     Patches. One that is `byHost` is a host controller's, and so goes to the copy
#   equal     What the host's object, the tenant's and the copy must all have
#   kept      What the host's object and the tenant's must have: only the tenant's own controllers read it
#   refused   Words of the tenant's refusal
#   reported  Words of a Warning Event in the tenant
#   warned    Words of the warning that the creation gets

# Pods
- kind: Pod
  name: metadata
  object:
    metadata:
      labels: {stays: a, goes: a}
      annotations: {kubernetes.io/ingress-bandwidth: 10M, karpenter.sh/do-not-disrupt: "true"}
  edits:
    - patch:
        metadata:
          labels: {goes: null, comes: b}
          annotations:
            kubernetes.io/egress-bandwidth: 20M
            karpenter.sh/do-not-disrupt: null
            controller.kubernetes.io/pod-deletion-cost: "5"
  equal:
    metadata:
      labels: {stays: a, goes: null, comes: b}
      annotations:
        kubernetes.io/ingress-bandwidth: 10M
        kubernetes.io/egress-bandwidth: 20M
        karpenter.sh/do-not-disrupt: null
  kept: {metadata: {annotations: {controller.kubernetes.io/pod-deletion-cost: "5"}}}
- kind: Pod
  name: apparmor
  object: {metadata: {annotations: {container.apparmor.security.beta.kubernetes.io/main: runtime/default}}}
  equal: {spec: {containers: [{securityContext: {appArmorProfile: {type: RuntimeDefault}}}]}}
- kind: Pod
  name: edited
  object: {spec: {tolerations: [{operator: Exists, effect: NoExecute}]}}
  edits:
    - patch:
        spec:
          activeDeadlineSeconds: 3600
          containers: [{name: main, image: "busybox:other"}]
          tolerations: [{operator: Exists, effect: NoExecute}, {key: example.com/spot, operator: Exists}]
  equal:
    spec:
      activeDeadlineSeconds: 3600
      containers: [{image: "busybox:other"}]
      tolerations: [{effect: NoExecute}, {key: example.com/spot}]
- kind: Pod
  name: resized
  object: {}
  edits: [{subresource: resize, patch: {spec: {containers: [{name: main, resources: {requests: {cpu: 2k}}}]}}}]
  equal: {spec: {containers: [{resources: {requests: {cpu: 2k}}}]}}
- kind: Pod
  name: gated
  running: true
  object: {spec: {readinessGates: [{conditionType: example.com/gate}]}}
  edits:
    - subresource: status
      patch: {status: {conditions: [{type: example.com/gate, status: "True"}, {type: example.com/note, status: "False"}]}}
  equal: {status: {conditions: {example.com/gate: "True", Ready: "True"}}}
  kept: {status: {conditions: {example.com/note: "False"}}}
- kind: Pod
  name: failed
  running: true
  object: {}
  edits: [{subresource: status, patch: {status: {phase: Failed}}}]
  reported: status.phase
- kind: Pod
  name: networks
  object: {metadata: {annotations: {k8s.v1.cni.cncf.io/networks: fast}}}
  warned: k8s.v1.cni.cncf.io/networks
  reported: k8s.v1.cni.cncf.io/networks
- kind: Pod
  name: critical
  object: {spec: {priorityClassName: system-cluster-critical}}
  warned: priorityClasses
  reported: priorityClasses
- {kind: Pod, name: with.dots, object: {}, reported: with-dots}
- kind: Pod
  name: resolvers
  object: {spec: {dnsConfig: {nameservers: [203.0.113.1, 203.0.113.2, 203.0.113.3]}}}
  reported: 203.0.113.3
- kind: Pod
  name: apart
  object:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {app: apart}}
              namespaces: [default]
              namespaceSelector: {matchLabels: {team: a}}
  reported: namespaces that match now
- {kind: Pod, name: fqdn, object: {spec: {subdomain: peers, setHostnameAsFQDN: true}}, refused: setHostnameAsFQDN}

# ConfigMaps and Secrets, with the pod that uses them
- kind: Pod
  name: reader
  object: {container: {envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: login}}]}}
  kept: {spec: {containers: [{envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: login}}]}]}}
- kind: ConfigMap
  name: settings
  object: {metadata: {labels: {team: a}}, data: {stays: a, goes: a}}
  edits: [{patch: {data: {goes: null}, binaryData: {comes: Yg==}, immutable: true}}]
  equal: {data: {stays: a, goes: null}, binaryData: {comes: Yg==}, immutable: true}
  kept: {metadata: {labels: {team: a}}}
- kind: Secret
  name: login
  object: {type: kubernetes.io/basic-auth, stringData: {username: a}}
  edits: [{patch: {stringData: {password: b}}}]
  equal: {type: kubernetes.io/basic-auth, data: {username: YQ==, password: Yg==}}

# Services and endpoints
- kind: Service
  name: routing
  object: {spec: {selector: {app: web}, ports: [{port: 80}]}}
  edits:
    - patch:
        metadata:
          labels: {service.kubernetes.io/service-proxy-name: other}
          annotations: {service.kubernetes.io/topology-mode: Auto}
        spec: {sessionAffinity: ClientIP, internalTrafficPolicy: Local, publishNotReadyAddresses: true}
  equal:
    metadata:
      labels: {service.kubernetes.io/service-proxy-name: other}
      annotations: {service.kubernetes.io/topology-mode: Auto}
    spec: {sessionAffinity: ClientIP, internalTrafficPolicy: Local, publishNotReadyAddresses: true}
- kind: Service
  name: own-balancer
  object:
    spec: {type: LoadBalancer, loadBalancerClass: example.com/own, allocateLoadBalancerNodePorts: false, ports: [{port: 80}]}
  edits:
    - subresource: status
      patch:
        status:
          loadBalancer: {ingress: [{hostname: own.example.test}]}
          conditions:
            - {type: ProxyReady, status: "True", reason: Up, message: up, lastTransitionTime: "2026-01-01T00:00:00Z"}
  kept: {status: {loadBalancer: {ingress: [{hostname: own.example.test}]}, conditions: {ProxyReady: "True"}}}
- kind: Service
  name: own-address
  object:
    spec: {type: LoadBalancer, loadBalancerClass: example.com/own, allocateLoadBalancerNodePorts: false, ports: [{port: 80}]}
  edits: [{subresource: status, patch: {status: {loadBalancer: {ingress: [{ip: 203.0.113.10}]}}}}]
  kept: {status: {loadBalancer: {ingress: [{ip: 203.0.113.10}]}}}
  reported: 203.0.113.10
- kind: Service
  name: two-balancers
  object:
    spec: {type: LoadBalancer, loadBalancerClass: example.com/own, allocateLoadBalancerNodePorts: false, ports: [{port: 80}]}
  edits:
    - {subresource: status, byHost: true, patch: {status: {loadBalancer: {ingress: [{hostname: host.example.test}]}}}}
    - {subresource: status, patch: {status: {loadBalancer: {ingress: [{hostname: own.example.test}]}}}}
  reported: status.loadBalancer
- kind: Service
  name: global
  object: {metadata: {annotations: {service.cilium.io/global: "true"}}, spec: {ports: [{port: 80}]}}
  warned: service.cilium.io/global
  reported: service.cilium.io/global
- {kind: Service, name: external, object: {spec: {externalIPs: [203.0.113.11], ports: [{port: 80}]}}, refused: externalIPs}
- kind: Service
  name: exposed
  object: {metadata: {annotations: {example.test/private: "true"}}, spec: {type: NodePort, ports: [{port: 80}]}}
  refused: example.test/private
- {kind: Service, name: unselected, object: {spec: {type: NodePort, ports: [{port: 80}]}}, reported: without a selector}
# An endpoint is reported on its Service, which has the same name here.
- {kind: Service, name: manual, object: {spec: {ports: [{port: 80}]}}, equal: {spec: {selector: null, ports: [{port: 80}]}}}
- kind: EndpointSlice
  name: manual
  object:
    metadata: {labels: {kubernetes.io/service-name: manual}}
    addressType: IPv4
    endpoints: [{addresses: [203.0.113.12]}]
    ports: [{port: 80}]
  edits: [{patch: {ports: [{port: 81, appProtocol: http}]}}]
  equal: {ports: [{port: 81, appProtocol: http}]}
  reported: 203.0.113.12

# Ingresses
- kind: Ingress
  name: site
  object: {spec: {ingressClassName: NAMESPACE, defaultBackend: {service: {name: routing, port: {number: 80}}}}}
  edits:
    - patch:
        metadata: {annotations: {nginx.ingress.kubernetes.io/allowlist-source-range: 203.0.113.0/24}}
        spec: {defaultBackend: {service: {port: {number: 81}}}}
    - {subresource: status, patch: {status: {loadBalancer: {ingress: [{hostname: own.example.test}]}}}}
  equal:
    metadata: {annotations: {nginx.ingress.kubernetes.io/allowlist-source-range: 203.0.113.0/24}}
    spec: {defaultBackend: {service: {port: {number: 81}}}}
  kept: {status: {loadBalancer: {ingress: [{hostname: own.example.test}]}}}
- kind: Service
  name: alias
  object: {spec: {type: ExternalName, externalName: elsewhere.example.test}}
  kept: {spec: {externalName: elsewhere.example.test}}
- kind: Ingress
  name: elsewhere
  object: {spec: {ingressClassName: NAMESPACE, defaultBackend: {service: {name: alias, port: {number: 80}}}}}
  reported: elsewhere.example.test
- kind: Ingress
  name: bucket
  object: {spec: {ingressClassName: NAMESPACE, defaultBackend: {resource: {apiGroup: example.com, kind: Bucket, name: a}}}}
  reported: spec.defaultBackend.resource

# NetworkPolicies and PodDisruptionBudgets
- kind: NetworkPolicy
  name: public
  object: {spec: {podSelector: {matchLabels: {app: web}}, policyTypes: [Ingress]}}
  edits: [{patch: {spec: {ingress: [{from: [{ipBlock: {cidr: 203.0.113.0/24}}], ports: [{port: 80, endPort: 90}]}]}}}]
  equal: {spec: {ingress: [{from: [{ipBlock: {cidr: 203.0.113.0/24}}], ports: [{port: 80, endPort: 90}]}]}}
- kind: NetworkPolicy
  name: private
  object:
    spec: {podSelector: {matchLabels: {app: web}}, policyTypes: [Egress], egress: [{to: [{ipBlock: {cidr: 172.20.0.0/24}}]}]}
  reported: 172.20.0.0/24
- kind: PodDisruptionBudget
  name: web
  object: {spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}}
  edits: [{patch: {spec: {minAvailable: 2, unhealthyPodEvictionPolicy: AlwaysAllow}}}]
  equal: {spec: {unhealthyPodEvictionPolicy: AlwaysAllow}}
  kept: {spec: {minAvailable: 2}}

# Storage
- kind: PersistentVolumeClaim
  name: tiered
  object:
    metadata: {annotations: {storage.example.test/tier: cold}}
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
  warned: storage.example.test/tier
  reported: storage.example.test/tier
