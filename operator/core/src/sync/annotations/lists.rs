//! The annotations that Sublet considers safe. The manual's page of them is generated from these lists.

/// Annotations that pass to the host. Each acts only on its own object's traffic, names no object of the host's or its
/// cloud's that the tenant's owner could not name there, and puts no text of the tenant's into a shared configuration.
pub struct Safe {
    pub prefix: &'static str,
    /// Separated by white space. A final `*` matches any ending.
    pub names: &'static str,
    /// A regular expression that the value must match.
    pub value: Option<&'static str>,
}

const fn any(prefix: &'static str, names: &'static str) -> Safe {
    Safe { prefix, names, value: None }
}

const fn only(prefix: &'static str, names: &'static str, value: &'static str) -> Safe {
    Safe { prefix, names, value: Some(value) }
}

const NGINX: &str = "nginx.ingress.kubernetes.io/";
const TRAEFIK: &str = "traefik.ingress.kubernetes.io/";
const SERVICE: &str = "service.beta.kubernetes.io/";
const ALB: &str = "alb.ingress.kubernetes.io/";

/// By the program that reads them.
pub const SAFE: &[(&str, &[Safe])] = &[
    (
        "Kubernetes and autoscalers",
        &[
            any(
                "",
                "cluster-autoscaler.kubernetes.io/* container.apparmor.security.beta.kubernetes.io/* \
                 karpenter.sh/do-not-disrupt kubectl.kubernetes.io/default-container kubernetes.io/description \
                 kubernetes.io/egress-bandwidth kubernetes.io/ingress-bandwidth \
                 service.kubernetes.io/topology-aware-hints service.kubernetes.io/topology-mode \
                 ingress.kubernetes.io/ssl-redirect",
            ),
            any(SERVICE, "load-balancer-source-ranges"),
        ],
    ),
    // Its webhook lets values through that nginx refuses, and one of those would stop every tenant's reloads.
    (
        "ingress-nginx",
        &[
            any(
                NGINX,
                "affinity affinity-mode allowlist-source-range auth-realm auth-secret auth-secret-type \
                    auth-tls-pass-certificate-to-upstream auth-tls-secret auth-tls-verify-client auth-type \
                    backend-protocol cors-allow-credentials cors-allow-headers cors-allow-methods cors-allow-origin \
                    cors-expose-headers cors-max-age denylist-source-range enable-cors force-ssl-redirect \
                    limit-allowlist limit-rate limit-rate-after limit-rpm limit-rps limit-whitelist load-balance \
                    preserve-trailing-slash proxy-body-size proxy-ssl-secret service-upstream \
                    session-cookie-change-on-failure session-cookie-expires session-cookie-max-age session-cookie-name \
                    session-cookie-path session-cookie-samesite session-cookie-secure ssl-passthrough ssl-redirect \
                    use-regex whitelist-source-range",
            ),
            only(
                NGINX,
                "proxy-connect-timeout proxy-next-upstream-timeout proxy-next-upstream-tries proxy-read-timeout \
                     proxy-send-timeout",
                "^[0-9]{1,7}$",
            ),
            only(NGINX, "auth-tls-verify-depth limit-burst-multiplier limit-connections", "^[1-9][0-9]{0,3}$"),
            only(NGINX, "client-body-buffer-size proxy-buffer-size", "^([1-9][0-9]{0,2}[kK]|[1-8][mM])$"),
            only(NGINX, "proxy-buffering proxy-request-buffering", "^(on|off)$"),
            only(NGINX, "proxy-http-version", "^1[.][01]$"),
            only(NGINX, "app-root rewrite-target", "^(/|[$][1-9])([A-Za-z0-9._~/-]|[$][1-9])*$"),
        ],
    ),
    (
        "Traefik",
        &[
            any(
                TRAEFIK,
                "router.tls service.passhostheader service.serversscheme service.sticky.cookie \
                      service.sticky.cookie.httponly service.sticky.cookie.maxage service.sticky.cookie.name \
                      service.sticky.cookie.path service.sticky.cookie.samesite service.sticky.cookie.secure",
            ),
            // The host's other entry points may be private ones.
            only(TRAEFIK, "router.entrypoints", "^web(secure)?(, ?web(secure)?)?$"),
        ],
    ),
    // Every namespace of a cluster may use a ClusterIssuer.
    (
        "cert-manager",
        &[
            any(
                "cert-manager.io/",
                "cluster-issuer duration private-key-algorithm private-key-encoding \
                                 private-key-rotation-policy private-key-size renew-before renew-before-percentage \
                                 revision-history-limit",
            ),
            any("", "kubernetes.io/tls-acme"),
        ],
    ),
    (
        "AWS",
        &[
            any(
                "service.beta.kubernetes.io/aws-load-balancer-",
                "backend-protocol connection-draining-enabled connection-draining-timeout connection-idle-timeout \
             cross-zone-load-balancing-enabled healthcheck-healthy-threshold healthcheck-interval healthcheck-path \
             healthcheck-protocol healthcheck-timeout healthcheck-unhealthy-threshold internal ip-address-type \
             nlb-target-type proxy-protocol scheme type",
            ),
            any(
                ALB,
                "backend-protocol backend-protocol-version healthcheck-interval-seconds healthcheck-path \
                  healthcheck-protocol healthcheck-timeout-seconds healthy-threshold-count inbound-cidrs \
                  ip-address-type listen-ports scheme ssl-redirect success-codes target-type unhealthy-threshold-count",
            ),
        ],
    ),
    (
        "Azure",
        &[
            any(
                "service.beta.kubernetes.io/azure-",
                "allowed-ip-ranges allowed-service-tags deny-all-except-load-balancer-source-ranges \
             load-balancer-health-probe-interval load-balancer-health-probe-num-of-probe \
             load-balancer-health-probe-protocol load-balancer-health-probe-request-path load-balancer-internal \
             load-balancer-tcp-idle-timeout",
            ),
            any("appgw.ingress.kubernetes.io/", "ssl-redirect use-private-ip"),
        ],
    ),
    (
        "Google Cloud",
        &[
            any(
                "",
                "cloud.google.com/app-protocols cloud.google.com/l4-rbs cloud.google.com/load-balancer-type \
                 kubernetes.io/ingress.allow-http networking.gke.io/internal-load-balancer-allow-global-access \
                 networking.gke.io/load-balancer-type",
            ),
            // Its other form names objects in the cloud.
            only("cloud.google.com/", "neg", r#"^[{] ?"ingress": ?(true|false) ?[}]$"#),
        ],
    ),
];

/// Annotations that affect no traffic on a host: tools' bookkeeping, and what only a controller in the tenant can
/// resolve. Separated by white space. A final `*` matches any ending.
pub const INERT: &str = "a8r.io/* acme.cert-manager.io/* app.kubernetes.io/* auth.istio.io/8089 cert-manager.io/issuer \
    cert-manager.io/issuer-group cert-manager.io/issuer-kind checkov.io/* checksum/* cloud.google.com/neg-status \
    config.k8s.io/* config.kubernetes.io/* description field.cattle.io/creatorId field.cattle.io/description \
    field.cattle.io/publicEndpoints helm.sh/* ignore-check.kube-linter.io/* ingress.kubernetes.io/proxy-body-size \
    internal.config.kubernetes.io/* kompose.* kube-linter.io/* kubectl.kubernetes.io/* kubernetes.io/change-cause \
    kubernetes.io/ingress.class metallb.io/ip-allocated-from-pool metallb.universe.tf/ip-allocated-from-pool \
    openshift.io/host.generated polaris.fairwinds.com/* prometheus.io/* pulumi.com/* reloader.stakater.com/* \
    skaffold.dev/*";

/// What ingress controllers read from the Service behind an Ingress or a route, including authentication settings.
pub const READ_FROM_BACKENDS: &str = "alb.ingress.kubernetes.io/* beta.cloud.google.com/backend-config \
    cloud.google.com/backend-config haproxy.org/* konghq.com/* projectcontour.io/* traefik.ingress.kubernetes.io/*";

/// What network plugins, container runtimes and other programs that only a host can run read from a pod or a Service.
/// No controller in the tenant can act in their place, so their author is told that they are dropped.
pub const READ_BY_NODES: &str = "cdi.k8s.io/* cni.projectcalico.org/* cpu-load-balancing.crio.io cpu-quota.crio.io \
    dev.gvisor.* iam.amazonaws.com/* io.cilium.* io.cilium/* io.katacontainers.* io.kubernetes.cri* \
    irq-load-balancing.crio.io k8s.ovn.org/* k8s.v1.cni.cncf.io/networks karpenter.sh/do-not-evict ovn.kubernetes.io/* \
    policy.cilium.io/* service.beta.openshift.io/* service.cilium.io/* v1.multus-cni.io/* vpc.amazonaws.com/*";

/// What provisioners and other storage controllers of a host read from a PVC or a VolumeSnapshot. None of these may be
/// inert or in [`READ_IN_TENANT`], or its author would not be told that it is dropped.
pub const READ_BY_PROVISIONERS: &str = "cinder.csi.openstack.org/* csi.hpe.com/* csi.vsphere.volume-requested-topology \
    ebs.csi.aws.com/* everest.io/* keyrotation.csiaddons.openshift.io/* px/* reclaimspace.csiaddons.openshift.io/* \
    resize.topolvm.io/* trident.netapp.io/* volumeType";

/// What Kubernetes, and the operators and backup tools that run in a tenant, keep on a PVC or a VolumeSnapshot. Any
/// other annotation that is dropped from one is reported. A PVC's own plan obeys or reports the two that Kubernetes
/// provisions by.
pub const READ_IN_TENANT: &str = "backup.velero.io/* cnpg.io/* k8up.io/* pv.kubernetes.io/* \
    snapshot.storage.kubernetes.io/* strimzi.io/* velero.io/* volume.alpha.kubernetes.io/* volume.beta.kubernetes.io/* \
    volume.kubernetes.io/*";
