//! How each field of a pod is synced.

use crate::sync::fields::{Fields, Newer};

pub const CONTAINERS: [&str; 3] = ["spec.initContainers[]", "spec.containers[]", "spec.ephemeralContainers[]"];
const VALUE_SOURCES: [&str; 3] = [
    "spec.initContainers[].env[].valueFrom",
    "spec.containers[].env[].valueFrom",
    "spec.ephemeralContainers[].env[].valueFrom",
];

pub const NEWER: &[Newer] = &[
    Newer { since: 34, paths: &["spec"], name: "resources" },
    Newer { since: 35, paths: &["spec"], name: "hostnameOverride" },
    Newer { since: 35, paths: &CONTAINERS, name: "restartPolicyRules" },
    Newer { since: 35, paths: &VALUE_SOURCES, name: "fileKeyRef" },
    Newer { since: 35, paths: &["spec.volumes[]"], name: "image" },
];

pub const TABLE: &[Fields] = &[
    Fields {
        paths: &["spec"],
        // The host's Pod Security level decides on the host* fields and the security contexts.
        passed: "activeDeadlineSeconds hostAliases hostIPC hostNetwork hostPID hostUsers hostnameOverride os \
                 readinessGates resources restartPolicy securityContext shareProcessNamespace \
                 terminationGracePeriodSeconds tolerations",
        translated: "affinity automountServiceAccountToken containers dnsConfig dnsPolicy enableServiceLinks \
                     ephemeralContainers hostname imagePullSecrets initContainers nodeName nodeSelector overhead \
                     preemptionPolicy priority priorityClassName resourceClaims runtimeClassName schedulerName \
                     schedulingGates schedulingGroup \
                     serviceAccount serviceAccountName setHostnameAsFQDN subdomain topologySpreadConstraints volumes",
        refused: &[("evictionResponders workloadRef", "the objects that it works with are not copied to the host")],
    },
    Fields {
        paths: &["spec.resourceClaims[]"],
        passed: "name",
        translated: "resourceClaimName resourceClaimTemplateName",
        refused: &[],
    },
    Fields { paths: &["spec.schedulingGroup"], passed: "", translated: "podGroupName", refused: &[] },
    Fields {
        paths: &CONTAINERS,
        passed: "args command image imagePullPolicy lifecycle livenessProbe name ports readinessProbe resizePolicy \
                 resources restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce \
                 targetContainerName terminationMessagePath terminationMessagePolicy tty volumeDevices workingDir",
        translated: "env envFrom volumeMounts",
        refused: &[],
    },
    Fields {
        paths: &VALUE_SOURCES,
        passed: "fileKeyRef resourceFieldRef",
        translated: "configMapKeyRef fieldRef secretKeyRef",
        refused: &[],
    },
    Fields {
        paths: &[
            "spec.initContainers[].envFrom[]",
            "spec.containers[].envFrom[]",
            "spec.ephemeralContainers[].envFrom[]",
        ],
        passed: "prefix",
        translated: "configMapRef secretRef",
        refused: &[],
    },
    Fields {
        paths: &["spec.volumes[]"],
        passed: "emptyDir hostPath image name",
        translated: "configMap csi downwardAPI ephemeral persistentVolumeClaim projected secret",
        refused: &[(
            "awsElasticBlockStore azureDisk azureFile cephfs cinder fc flexVolume flocker gcePersistentDisk gitRepo \
             glusterfs iscsi nfs photonPersistentDisk portworxVolume quobyte rbd scaleIO storageos vsphereVolume",
            "the node would reach the storage with its own identity; use a PersistentVolumeClaim",
        )],
    },
    Fields {
        paths: &["spec.volumes[].projected.sources[]"],
        passed: "",
        translated: "clusterTrustBundle configMap downwardAPI podCertificate secret serviceAccountToken",
        refused: &[],
    },
    Fields {
        paths: &["spec.volumes[].projected.sources[].clusterTrustBundle"],
        passed: "user",
        translated: "labelSelector name optional path signerName",
        refused: &[],
    },
    Fields {
        paths: &["spec.volumes[].projected.sources[].podCertificate"],
        passed: "user",
        translated: "certificateChainPath credentialBundlePath keyPath keyType maxExpirationSeconds signerName \
                     userAnnotations",
        refused: &[],
    },
    Fields {
        paths: &["spec.volumes[].projected.sources[].serviceAccountToken"],
        passed: "user",
        translated: "audience expirationSeconds path",
        refused: &[],
    },
];

/// The one refusal that depends on two fields, as CEL and as its message.
pub const FULL_HOSTNAME: (&str, &str) = (
    "!object.spec.?setHostnameAsFQDN.orValue(false) || object.spec.?subdomain.orValue('') == ''",
    "spec.setHostnameAsFQDN is not supported in a tenant: the node would put the host's namespace into the name",
);

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;

    use super::*;
    use crate::json::Json;
    use crate::sync::fields::assert_classified;

    #[test]
    fn every_field_of_a_pod_is_classified() {
        assert_classified::<core::PodSpec>(TABLE, "spec");
        assert_classified::<core::PodResourceClaim>(TABLE, "spec.resourceClaims[]");
        assert_classified::<core::PodSchedulingGroup>(TABLE, "spec.schedulingGroup");
        assert_classified::<core::Container>(TABLE, "spec.containers[]");
        assert_classified::<core::EphemeralContainer>(TABLE, "spec.ephemeralContainers[]");
        assert_classified::<core::EnvVarSource>(TABLE, "spec.containers[].env[].valueFrom");
        assert_classified::<core::EnvFromSource>(TABLE, "spec.containers[].envFrom[]");
        assert_classified::<core::Volume>(TABLE, "spec.volumes[]");
        assert_classified::<core::VolumeProjection>(TABLE, "spec.volumes[].projected.sources[]");
        let token = "spec.volumes[].projected.sources[].serviceAccountToken";
        assert_classified::<core::ServiceAccountTokenProjection>(TABLE, token);
        let bundle = "spec.volumes[].projected.sources[].clusterTrustBundle";
        assert_classified::<core::ClusterTrustBundleProjection>(TABLE, bundle);
        let certificate = "spec.volumes[].projected.sources[].podCertificate";
        assert_classified::<core::PodCertificateProjection>(TABLE, certificate);
    }

    /// What the table passes whole, such as a probe, could gain a field that names an object. Before you accept a
    /// change here, classify each new field, and add to `NEWER` those that an older host drops.
    #[test]
    fn every_field_at_any_depth_has_been_reviewed() {
        let schema = schemars::schema_for!(core::PodSpec).to_value();
        let line = |(name, definition): (&str, &serde_json::Value)| {
            let fields: Vec<_> = definition.entries("properties").map(|(field, _)| field).collect();
            format!("{}: {}", name.rsplit('.').next().unwrap(), fields.join(" "))
        };
        insta::assert_snapshot!(schema.entries("$defs").map(line).collect::<Vec<_>>().join("\n"));
    }
}
