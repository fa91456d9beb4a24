//! The reasons of Sublet's conditions. The troubleshooting page is generated from this file.

use std::fmt;

/// A heading of the troubleshooting page.
pub struct Section {
    pub title: &'static str,
    pub introduction: &'static str,
    pub reasons: &'static [Reason],
}

macro_rules! reasons {
    (
        [$($healthy:ident),+]
        $($title:literal, $introduction:literal { $($name:ident: $meaning:literal => $advice:literal,)+ })+
    ) => {
        /// A variant's name is the reason as a condition has it.
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        #[non_exhaustive]
        pub enum Reason {
            $($healthy,)+
            $($($name,)+)+
        }

        impl Reason {
            /// The reasons that need no action.
            pub const HEALTHY: &[Self] = &[$(Self::$healthy),+];
            /// All the others.
            pub const SECTIONS: &[Section] =
                &[$(Section { title: $title, introduction: $introduction, reasons: &[$(Self::$name),+] }),+];

            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$healthy => stringify!($healthy),)+
                    $($(Self::$name => stringify!($name),)+)+
                }
            }

            /// What it means, and what to do. The advice has `<name>`, `<namespace>` and `<id>` for the tenant's.
            pub fn meaning_and_advice(self) -> Option<(&'static str, &'static str)> {
                match self {
                    $(Self::$healthy)|+ => None,
                    $($(Self::$name => Some(($meaning, $advice)),)+)+
                }
            }
        }
    };
}

impl Reason {
    /// `None` for a reason of another release.
    pub fn parse(text: &str) -> Option<Self> {
        let unhealthy = Self::SECTIONS.iter().flat_map(|section| section.reasons);
        Self::HEALTHY.iter().chain(unhealthy).copied().find(|reason| reason.as_str() == text)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl PartialEq<Reason> for String {
    fn eq(&self, reason: &Reason) -> bool {
        self == reason.as_str()
    }
}

reasons! {
    [Ready, Intact, Awake, Requested, Scheduled, Idle, Rotated, Retain, Completed, Restored]

    "The tenant and its parts",
    "The parts' conditions are `ControlPlaneReady`, `SyncerReady` and `DNSReady`. `Reconciling` and `Stalled` \
     repeat the reason of `Ready`. `Reconciled` appears, as `False`, while a write fails that no other condition \
     reports." {
        Starting: "A part is starting or being replaced. On `Ready`, the condition of its part, `PluginsReady` \
             and `SharingReady`."
            => "Wait. If it lasts for minutes, read the Events in `kubectl -n <namespace> describe pod <name>-0`, \
                and ask the host's admin to run `sublet doctor`.",
        Paused: "`spec.paused` is set. Pods keep running, and nothing is reconciled or synced. On `Ready`, \
             `SyncerReady`."
            => "Resume with `kubectl -n <namespace> patch virtualcluster <name> --type=merge -p \
                '{\"spec\":{\"paused\":false}}'`.",
        ClassMissing: "The class that the VirtualCluster names does not exist. On `Ready`, `Stalled`."
            => "Set `spec.className` to a class that the message lists, or ask the host's admin to \
                create the class.",
        NotAllowed: "The VirtualCluster asks for more than its class grants. A running tenant keeps running. On \
             `Ready`, `Stalled`, `SharingReady`."
            => "Remove from the spec what the message names, choose a class that grants it, or ask the host's admin \
                to change the class.",
        InvalidSpec: "A field of the VirtualCluster or its class cannot be used. On `Ready`, `Stalled`."
            => "Correct the field that the message names. If it is the class's, ask the host's admin. A control \
                plane's `priorityClassName` must be a PriorityClass of the host, and no request in its \
                `resources` may be above its limit.",
        RolledBack: "A change of the spec, the class or Sublet gave the control plane a pod that did not start, so it \
             [runs as it did before](../tenants/day-two.md#a-change-that-fails). On `Ready`, `Stalled`."
            => "Correct or undo the change. If the cause lay elsewhere and is gone, try the same change again with \
                `kubectl -n <namespace> annotate --overwrite virtualcluster <name> sublet.dev/retry=$(date +%s)`.",
        NameConflict: "An object that the tenant needs exists and belongs to something else. On `Ready`, \
             `Stalled`, `Exposed`."
            => "Remove the object that the message names, or create the VirtualCluster under another name.",
        HostTooOld: "The host has no ServiceCIDR `kubernetes`. On `Ready`, `Stalled`."
            => "Ask the host's admin to upgrade the host to Kubernetes 1.33 or later.",
        InvalidKeys: "The Secret with the tenant's CAs is damaged. On `Ready`, `Stalled`."
            => "Ask the host's admin to restore the Secret `<id>-authority` in the operator's namespace. If they \
                delete it instead, the operator rebuilds it from `<name>-pki`, which must be intact.",
        HostRefused: "The host refused one of the operator's objects. On `Ready`, `Exposed`, `ArgoCDRegistered`, \
             `BackedUp`, `PluginsReady`, `SharingReady`."
            => "The message has the host's answer. Ask the host's admin to raise the quota, change the admission \
                policy or add what the host lacks; the operator tries again by itself.",
        HostUnavailable: "The host's API server did not answer, or asked the operator to wait. On the same \
             conditions as `HostRefused`."
            => "Wait: the operator retries. If it lasts, ask the host's admin to check the API server.",
        NamespaceTerminating: "Someone has deleted the tenant's workload namespace. On `Ready`."
            => "Wait: the operator creates the namespace again, and the syncer the copies. A bound PVC becomes `Lost`. \
                If it lasts, the host's admin can see what remains with `kubectl describe namespace <id>`.",
        StorageClassMissing: "etcd's PVC names no StorageClass that the host has. On `Ready`, \
             `ControlPlaneReady`."
            => "Set `spec.controlPlane.storage.storageClassName` to a StorageClass that the host's admin names, or \
                create the tenant again with `--ephemeral` if its objects need not outlive a restart.",
        VolumePending: "etcd's PVC is not bound, or another PVC prevents a retained PV from binding. On \
             `Ready`, `ControlPlaneReady`, `Retained`."
            => "Read the Events in `kubectl -n <namespace> describe pvc data-<name>-0`, and check that the \
                StorageClass's provisioner runs and has room.",
        ImagePullFailed: "A node cannot pull an image. On `Ready`, the condition of its part, and `PluginsReady`."
            => "Check that `spec.version` is a released version, or a plugin's `image` in the class, and that the \
                host's nodes reach the registry. The class's `images` can name a registry mirror.",
        Unschedulable: "No host node fits a pod. On `Ready`, the condition of its part, and `PluginsReady`."
            => "The message has the scheduler's reasons. For the control plane, relax `nodeSelector`, `tolerations` \
                or `resources` under `spec.controlPlane`; for DNS, `spec.nodes.selector`. Otherwise the host needs \
                more room.",
        PodRefused: "The host's quota or admission refused a pod. On `Ready`, the condition of its part, and \
             `PluginsReady`."
            => "Ask the host's admin to raise the quota or change the policy that the message names. If a quota \
                demands limits of the control plane, set them in `spec.controlPlane.resources`.",
        Crashing: "A container exits or cannot start. On `Ready`, the condition of its part, and `PluginsReady`."
            => "Read its log, which `sublet support-bundle <name> -n <namespace>` gathers for the control plane, \
                and when the host's admin runs it, for the syncer and plugins. \
                After OOMKilled, raise the memory limit in `spec.controlPlane.resources`, \
                or in the class's `sync.resources` or `plugins`. After a change of feature gates, undo it. \
                For CoreDNS, correct the ConfigMap `coredns` or `coredns-custom` in the tenant's `kube-system`.",
        Unresponsive: "The syncer's pod runs but does not renew its Lease, or a plugin has stopped registering. \
             On `Ready`, `SyncerReady`, `PluginsReady`."
            => "Ask the host's admin to check the node of the syncer or plugin that the message names, and to \
                delete its pod. The replacement carries on from there.",
        TenantUnreachable: "The syncer gets no answer from the tenant's API. On `Ready`, `SyncerReady`."
            => "If the control plane is restarting, wait. Otherwise check that no NetworkPolicy in `<namespace>` \
                keeps the operator's namespace from port 6443 of the pod `<name>-0`.",
        Behind: "The syncer cannot read the host or the tenant, or changes are slow to sync. On `Ready`, \
             `SyncerReady`."
            => "If the message names an error, remove its cause. Otherwise look for what floods the tenant with \
                changes, or ask the host's admin to raise the class's `sync.resources`.",
        ClaimsLost: "Bound PVCs of the tenant have no PV any more, as after a restore into another tenant or the \
             deletion of the workload namespace. Their pods cannot start. On `VolumesBound`, and as an Event."
            => "In the tenant, delete each PVC that the message names, and its pods. A new PVC gets an empty PV, so \
                bring the data back from the application's own backup.",
        AnnotationsDropped: "An Ingress, route or Service from before an upgrade of Sublet is served without \
             [annotations](../tenants/annotations.md#after-an-upgrade-from-the-first-release) that may \
             restrict it. On `AnnotationsHonored`, and as an Event in the tenant."
            => "Check at once whether what the message names is open to more callers than its author meant. Then \
                remove the annotation, or ask the host's admin to list it in the class's `sync.allowedAnnotations` or \
                `sync.ignoredAnnotations`.",
    }
    "etcd and its members", "" {
        StoreChanged: "etcd's persistent data is empty, was rolled back by hand, or is not what the copies \
             came from. Nothing is synced or deleted. On `Ready`, `SyncerReady`, `StoreIntact`."
            => "Restore the PV of the PVC `data-<name>-0`, or a backup with `sublet restore`. To start afresh \
                instead, which deletes the existing pods, run `kubectl -n <namespace> annotate --overwrite \
                virtualcluster <name> sublet.dev/accept-store=IDENTITY` with the identity from the message.",
        StoreReset: "An ephemeral etcd started empty. The tenant is Ready, without its earlier objects. On \
             `StoreIntact`."
            => "Apply the tenant's manifests again. For objects that outlive a restart, create the tenant without \
                `--ephemeral`.",
        ExternalStoreFailed: "The operator cannot make or remove the tenant's user in the shared etcd. On \
             `Ready`, `StoreEnrolled`, and as an Event during a deletion."
            => "Ask the host's admin to check that the class's `externalEtcd` answers, has authentication on, and \
                accepts what is in its Secret. The operator tries again by itself.",
        Growing: "The control plane has fewer than its three replicas so far. On `HighlyAvailable`."
            => "Wait: members join one at a time. If it lasts, the message says what holds up the next.",
        Degraded: "A replica of the control plane or of the syncer is not serving. On `HighlyAvailable`."
            => "Remove the cause that the message gives. If a pod's node or zone is gone for good and the other two \
                serve, delete its PVC and then the pod. If two are gone for good, etcd has lost its quorum: run \
                `sublet restore <name> -n <namespace> --from-member N` with the number of the third.",
        Colocated: "Two replicas run on one node, whose loss would stop the API, syncing or DNS. On `HighlyAvailable`."
            => "Wait if the message says that one moves. Otherwise the host needs a third node that the control \
                plane may use, with room for a replica, in the zone of its PV. For DNS, uncordon the tenant's \
                nodes, or give it a second one.",
        VolumeDeleted: "Someone has deleted a PVC of etcd, and the operator [keeps its \
             data](../tenants/deletion.md#a-deleted-pvc-of-etcd). On `DataSafe`, and as an Event."
            => "Wait: the control plane's pod restarts, and a new PVC binds the same PV.",
        NoSpace: "etcd has reached its quota of 2 GiB, and accepts only deletions. On `Ready`, `StoreWritable`."
            => "Delete objects in the tenant. The operator then compacts etcd and clears the alarm.",
        Corrupt: "etcd's members hold different data. On `Ready`, `StoreWritable`."
            => "The operator does not repair this. Restore a backup: `sublet restore <name> -n <namespace> --latest`.",
    }
    "Upgrades and key rotation", "" {
        Snapshotting: "An etcd snapshot is being taken before an upgrade. On `Upgraded`."
            => "Wait. The upgrade starts when etcd runs and the snapshot is written.",
        SnapshotFailed: "etcd's snapshot failed, so this step of the upgrade has not begun. On `Upgraded`."
            => "Remove the cause, often a full PV, and edit the spec to have it tried again. To upgrade without \
                a snapshot, run `kubectl -n <namespace> annotate --overwrite virtualcluster <name> \
                sublet.dev/skip-snapshot=VERSION`.",
        Rolling: "Replicas go to the new Kubernetes or etcd one at a time. On `Upgraded`, also a class's."
            => "Wait. Workloads do not restart.",
        UpgradeFailed: "A pod of the new version does not come up, and the upgrade has stopped. On `Upgraded`."
            => "Remove the cause that the message gives. While `status.version` is the old one, setting \
                `spec.version` back undoes the upgrade. If the class began it, its admin changes \
                `spec.upgrade.version`.",
        OutsideWindow: "A class's next upgrade waits for its maintenance window, or for the interval after a wave. On \
             a class's `Upgraded`."
            => "Wait, or change the class's `spec.upgrade`.",
        Halted: "The upgrade of one of a class's tenants has failed, so no other begins. On a class's `Upgraded`."
            => "Run `sublet status` for the tenant that the message names. Remove the cause, add the tenant to \
                `spec.upgrade.skip`, or choose another `spec.upgrade.version`.",
        Trusting: "A new key is trusted, and is not in use yet. On `AuthorityRotated`, `ServiceAccountKeyRotated`, \
             `EncryptionKeyRotated`."
            => "Wait. The message says when the new key comes into use.",
        RotationPending: "A backup or a restore is under way, so the rotation has not begun. On \
             `EncryptionKeyRotated`."
            => "Wait. It begins when that has finished.",
        Rewriting: "Secrets are being encrypted with the new key. On `EncryptionKeyRotated`."
            => "Wait. It goes on while the tenant is awake and all of its API servers are Ready.",
        RewriteFailed: "A Secret could not be rewritten, so the old key stays. On `EncryptionKeyRotated`."
            => "Have the tenant's webhooks and admission policies let the user `system:sublet:syncer` update the \
                Secret that the message names, or delete that Secret. It is tried again every 30 seconds.",
        Retiring: "The new key signs, and the old one is still trusted. On `AuthorityRotated`, \
             `ServiceAccountKeyRotated`."
            => "Before the time in the message, replace the copied kubeconfigs or long-lived tokens that the old \
                key signed.",
    }
    "Sleep", "" {
        Asleep: "The tenant runs no pod, on purpose. On `Ready`, which stays `True`, and the conditions of its \
             parts."
            => "Make a request to its API, or run `sublet wake <name> -n <namespace>`.",
        FallingAsleep: "The tenant's pods are stopping. On `Asleep`."
            => "Wait. A pod gets its grace period, up to two minutes.",
        Waking: "The tenant is starting after sleep. On `Asleep`."
            => "Wait. If it lasts, the condition `Ready` has the cause.",
        PutOff: "Sleep is due, but would lose the work of a pod, or interrupt an upgrade, a backup or a restore. \
             Or a GitOps tool has a change to apply, or the tenant's traffic is unknown. On `Asleep`."
            => "Wait for it to end. A pod can be stopped regardless with `sublet sleep <name> -n <namespace>`.",
        TrafficUnknown: "The class's `trafficMetrics` cannot be read, so the tenant does not sleep for idleness. On \
             `TrafficObserved`, which appears only while it is `False`."
            => "Show the message to the host's admin. `sublet sleep <name> -n <namespace>` and a schedule still work.",
        InvalidRequest: "An annotation that asks for sleep or waking cannot be read. On `Asleep`."
            => "Remove the annotation that the message names, or set it to a time such as 2030-01-02T15:04:05Z.",
        EphemeralStore: "Sleep is asked for, but would lose the tenant's objects. On `Asleep`."
            => "Remove `spec.sleep` and any request to sleep, or create the tenant again without `--ephemeral`.",
    }
    "Exposure and bootstrap", "" {
        AddressPending: "The API's LoadBalancer Service has no external IP or hostname. On `Exposed`."
            => "Wait. If it lasts, read the Events in `kubectl -n <namespace> describe service <name>`.",
        RouteRejected: "The host's Gateway or router refuses the API's route. On `Exposed`."
            => "Ask the host's admin to admit routes from this namespace for the class's domain.",
        BootstrapPending: "The manifests and charts of this spec have not been applied yet. On `Bootstrapped`."
            => "Wait until the tenant is Ready, or wake it if it sleeps.",
        SourceMissing: "A source of `spec.bootstrap` does not exist or is not offered for it, or the host's \
             object of an import does not exist or is a headless Service. On `Bootstrapped`, \
             `SharingReady`."
            => "Create the object that the message names. A source of `spec.bootstrap` needs the label \
                `sublet.dev/bootstrap=true`.",
        InvalidManifest: "A file in a source cannot be read, so nothing is applied. On `Bootstrapped`."
            => "Correct or remove the entry that the message names.",
        ApplyFailed: "The tenant refused some of the manifests, or did not answer. On `Bootstrapped`."
            => "If it lasts, try the file in the tenant with `kubectl apply --server-side --dry-run=server`.",
        ChartInstalling: "Helm is installing, upgrading or uninstalling a release. On `Bootstrapped`."
            => "Wait. Helm gives up after the chart's `timeoutSeconds`, and `status.charts` shows each release.",
        ChartFailed: "Helm has failed, and is run again with back-off. The charts after this one wait. On \
             `Bootstrapped`."
            => "Correct what Helm's error names. A change to the chart's entry is tried at once.",
        InvalidChart: "A chart's ConfigMap, Secret or values cannot be used, or the class has a release of its name. \
             On `Bootstrapped`."
            => "Correct the object or the entry of `bootstrap.charts` that the message names.",
    }
    "Sharing and plugins", "" {
        DefinitionMissing: "The host does not serve a shared custom resource. On `SharingReady`."
            => "Ask the host's admin to install the CRD, or remove it from `spec.sync.customResources`.",
        Conflict: "The tenant has its own CRD or object of a shared name, or an export's name is taken on the \
             host. On `SharingReady`."
            => "Remove the object that the message names, or change the entry in `spec.sync`.",
        NamespaceMissing: "The tenant lacks the namespace of an import or a mirror. On `SharingReady`."
            => "Create the namespace in the tenant.",
        CannotWatch: "The syncer cannot list a shared resource. On `SharingReady`."
            => "The message has the error. Often the resource's conversion webhook on the host is down; ask the \
                host's admin.",
        Unsupported: "As an Event on an Ingress, route or Service, see \
             [annotations](../tenants/annotations.md#where-it-is-checked). Otherwise: the class's entry for a \
             custom resource cannot work, or the etcd to restore is ephemeral. On \
             `SharingReady`, `Restored`."
            => "For a shared resource, ask the host's admin to correct the class's entry. For a restore, use a \
                new tenant whose etcd is not ephemeral.",
        NotRegistered: "A plugin runs, and has not called the syncer's `/register`. On `PluginsReady`."
            => "Ask the host's admin to read the plugin's log, and to check its `image`, `command` and `args` in \
                the class.",
        WrongVersion: "A plugin speaks no protocol that the syncer does. On `PluginsReady`."
            => "Ask the host's admin for an image of the plugin that speaks one of the syncer's protocols, which \
                the message lists.",
        Garbled: "A plugin's registration cannot be read. On `PluginsReady`."
            => "Give the message to the plugin's author.",
        Slow: "A plugin's registration did not arrive whole in time. On `PluginsReady`."
            => "If it lasts, ask the host's admin to raise the plugin's `resources` in the class, or tell its \
                author.",
    }
    "Backups and restores", "" {
        Waiting: "A backup cannot start yet, or no scheduled one has finished. On a backup's `Ready`, and \
             `BackedUp`."
            => "Wait. A backup starts when the tenant is not paused, its class admits it, its control plane is \
                Ready, and no other backup, restore or rotation of the encryption key is under way.",
        Overdue: "A scheduled backup is over an hour late, since it cannot start. On `BackedUp`."
            => "Remove the cause that the message gives. The backup then starts by itself.",
        Running: "A backup's Job is running. On a backup's `Ready`."
            => "Wait. If the message names a cause, such as a missing Secret, remove it.",
        Failed: "A backup or a restore failed, and is not tried again. On a \
             backup's `Ready` and `Stalled`, `BackedUp`, `Restored`, `NamespaceRestored`."
            => "Remove the cause that the message gives. Then take another backup with `sublet backup <name> -n \
                <namespace>`, or run `sublet restore` again.",
        Verifying: "A Job reads the whole file to restore. A live tenant keeps running. On `Restored` and \
             `NamespaceRestored`."
            => "Wait. If the message names a cause, such as a missing Secret, remove it.",
        BackupRefused: "The restore failed [a check](../tenants/backups.md#what-is-checked-first), or the tenant \
             was paused or Stalled. Nothing was changed. On `Restored` and `NamespaceRestored`."
            => "Remove the cause that the message gives. For a wrong key, check the Secret that the destination's \
                `keySecretName` names. Then run `sublet restore` again, or remove `spec.backups.restore` and add it again.",
        Stopping: "The control plane and the syncer stop for a restore. The tenant's pods keep running. On \
             `Restored`."
            => "Wait. If it lasts, look for a pod of the control plane or the syncer that stays Terminating.",
        Replacing: "Jobs save and replace etcd's data, and the tenant's API is down. On `Restored`."
            => "Wait. If the message names a cause, such as an unschedulable pod, remove it.",
        Restoring: "One namespace is being restored, and the tenant keeps running. On `NamespaceRestored`."
            => "Wait. If the message names a cause, such as an unschedulable pod, remove it.",
        PartlyRestored: "The namespace was created, but lacks some of its objects, or a PVC lacks its data. On \
             `NamespaceRestored`."
            => "Read the ConfigMap `sublet-restore` in that namespace. To have it all, remove the causes, delete the \
                namespace, and run `sublet restore` again.",
        Withdrawn: "The request to restore changed before it was carried out. On `Restored`."
            => "Wait. The operator goes on with what `spec.backups.restore` says now.",
    }
    "Pools and claims",
    "These are reasons of `Ready` on a [pool or a claim](../tenants/pools.md). A claim that has a tenant repeats that \
     tenant's reason." {
        Filling: "A pool has fewer spares of its present template than it is to keep."
            => "Wait. The message names a spare that is not ready yet, and why.",
        SpareBroken: "A spare is Stalled, or has not become ready in 15 minutes. Also on `Stalled`."
            => "Remove the cause that the message gives, in the pool's template or on the host. A broken spare is \
                replaced when the template changes, when you delete it, or after an hour.",
        TenantLimit: "The namespace has as many VirtualClusters as the class's `maxTenantsPerNamespace` allows. A \
             claim waits for room, and a pool is `Stalled`."
            => "Delete a claim or a VirtualCluster, make a pool smaller, or ask the host's admin to raise the limit.",
        PoolMissing: "The pool that a claim names is not in the claim's namespace. Also on `Stalled`."
            => "Create the pool, or create the claim again with a name from `kubectl -n <namespace> get vcpool`.",
        TenantLost: "A claim's VirtualCluster was deleted, and a claim never gets a second one. Also on `Stalled`."
            => "Delete the claim, and create it again for a new tenant.",
    }
    "The VirtualCluster as a whole", "" {
        NotObserved: "`status.observedGeneration` is behind the spec. Only `sublet status` gives this reason."
            => "This passes in seconds. If it does not, no operator is running: ask the host's admin to run \
                `sublet doctor`.",
        Terminating: "The VirtualCluster is being deleted. On `Ready`."
            => "Wait. If it lasts, the host's admin can see what remains with `kubectl describe namespace <id>`, and \
                with `sublet doctor` whether the operator runs. If no VolumeSnapshot is left there, a PVC's finalizer \
                `snapshot.storage.kubernetes.io/pvc-as-source-protection` can be removed.",
    }
    "Drain holds",
    "These are the reasons in `status.drainHolds` and of `sublet drain-check`. The class's `drain.maxHoldSeconds` \
     ends any hold." {
        Budget: "A PodDisruptionBudget of the tenant allows no eviction."
            => "In the tenant, add replicas or repair the unhealthy ones, or loosen the PDB. A pod must be \
                selected by at most one PDB.",
        Refused: "The tenant refused the eviction for another cause, such as an admission webhook."
            => "In the tenant, repair or remove what the message names.",
        GracePeriod: "The pod is stopping slowly."
            => "Wait for the pod to stop, or delete it in the tenant with a shorter `--grace-period`.",
        Annotation: "An annotation keeps autoscalers from moving the pod."
            => "Remove the annotation from the pod in the tenant, or delete the pod when its work is done.",
    }
    "A tenant's pods", "These are reasons of a pod's condition `PodScheduled`, besides `Unschedulable` and `Unsupported`." {
        NodeNotAvailable: "The pod's `nodeName` is a host node that the tenant may not use."
            => "Create the pod again with a node from `kubectl get nodes` in the tenant, or with none.",
        OwnNodesDisabled: "The pod can run only on nodes that the tenant has registered itself."
            => "Set `spec.nodes.ownNodes`, which runs a scheduler for those nodes.",
    }
}
