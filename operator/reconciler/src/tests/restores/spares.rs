//! A pool's tenant that starts from a backup.

use serde_json::json;
use sublet_crds::POOL_LABEL;

use super::{Host, Stage, destination, encryption, file, pass};

#[tokio::test(start_paused = true)]
async fn a_spare_that_asks_for_its_own_encryption_key_replaces_the_backups_after_the_restore() {
    for (is_pooled, expected) in [(true, Stage::Trusting), (false, Stage::Rotated)] {
        let backups = json!({"destination": destination(), "restore": file()});
        let spec = json!({"controlPlane": {"keyGenerations": {"encryption": 1}}, "backups": backups});
        let mut host = Host::new(spec, json!({}));
        host.edit(json!({"backups": {"restore": {"skipSave": true}}}));
        if is_pooled {
            host.api.put(&host.address(), json!({"metadata": {"labels": {POOL_LABEL: "ci"}}}));
        }
        let stage = |host: &Host| encryption::rotation(&host.keys(&host.names.cas())).map(|rotation| rotation.stage);
        pass(&mut host, &["Verify", "Fetch"]).await;
        assert_eq!(stage(&host).is_none(), is_pooled, "the rotation must not hold up the restore");
        pass(&mut host, &["Swap"]).await;
        host.step_until(|host| host.reason("Restored") == "Restored" && stage(host) == Some(expected)).await;
    }
}
