use std::sync::Mutex;

use object_store::ObjectStoreExt;
use serde_json::{Value, json};
use sublet_runtime::server;

use super::*;

/// A server on the loopback address that hands out credentials, and is busy at the first upload. Its log has each
/// upload's path and headers.
async fn serve() -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, uploads) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<_>>>::default());
    let log = uploads.clone();
    let answer = move |request: server::Request| {
        let mut log = log.lock().unwrap();
        let mut response = if request.method() == "PUT" {
            log.push(format!("{} {:?}", request.uri(), request.headers()));
            server::text(if log.len() == 1 { 503 } else { 200 }, "")
        } else {
            let aws = json!({"AccessKeyId": "from-the-agent", "SecretAccessKey": "s", "Token": "t", "Expiration": "2100-01-01T00:00:00Z"});
            server::json(200, &aws)
        };
        response.headers_mut().insert("etag", "1".parse().unwrap());
        std::future::ready(response)
    };
    tokio::spawn(server::serve(listener, None, <_>::default(), answer));
    (url, uploads)
}

/// The upload that succeeded. `URL` stands for the server's, in both arguments.
async fn upload(mut destination: Value, environment: &[(&str, &str)]) -> String {
    let (url, uploads) = serve().await;
    destination["keySecretName"] = "key".into();
    let destination = serde_json::from_str(&destination.to_string().replace("URL", &url)).unwrap();
    let environment =
        environment.iter().map(|(name, value)| ((*name).to_owned(), value.replace("URL", &url))).collect();
    open(&destination, &environment).unwrap().put(&"file".into(), "content".into()).await.unwrap();
    let uploads = uploads.lock().unwrap();
    assert_eq!(uploads.len(), 2, "the first is refused, and retried");
    uploads[1].clone()
}

/// It stands for a projected token.
const TOKEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/storage/token");

#[tokio::test]
async fn s3_gets_a_checksum_for_object_lock_and_a_signature_with_the_secrets_key() {
    let s3 = json!({"s3": {"endpoint": "URL", "bucket": "b", "prefix": "a/b/"}});
    let sent = upload(s3, &[(ACCESS_KEY, "static\n"), (SECRET_KEY, "s\n")]).await;
    assert!(
        sent.starts_with("/b/a/b/file ")
            && sent.contains("x-amz-checksum-sha256")
            && sent.contains("Credential=static/"),
        "{sent}"
    );
}

#[tokio::test]
async fn s3_takes_its_key_from_eks_pod_identity() {
    let environment =
        [("AWS_CONTAINER_CREDENTIALS_FULL_URI", "URL/aws"), ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", TOKEN)];
    let sent = upload(json!({"s3": {"endpoint": "URL", "bucket": "b"}}), &environment).await;
    assert!(sent.contains("Credential=from-the-agent/"), "{sent}");
}

#[tokio::test]
async fn azure_takes_an_account_key() {
    let azure = json!({"azure": {"account": "a", "container": "c", "prefix": "p"}});
    let sent = upload(azure, &[("AZURE_STORAGE_ENDPOINT", "URL"), (AZURE_KEY, "a2V5")]).await;
    assert!(sent.starts_with("/c/p/file ") && sent.contains("SharedKey a:"), "{sent}");
}

#[tokio::test]
async fn gcs_takes_a_service_accounts_key() {
    let key = json!({"gcs_base_url": "URL", "disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""});
    let sent = upload(json!({"gcs": {"bucket": "b"}}), &[(GCS_KEY, &key.to_string())]).await;
    assert!(sent.starts_with("/b/file "), "{sent}");
}

/// The expected key is what `openssl dgst -sha256 -hmac` gives.
#[test]
fn each_folder_has_a_key_of_its_own_which_a_weak_key_does_not_give() {
    let key = "0123456789abcdef".repeat(2);
    assert_eq!(
        derive(&format!("{key}\n"), Some("team/dev")).unwrap(),
        "b0403ac539e62de5590451fb4dbc3140d9a6e180fc33bfa06183dc987ba421d8"
    );
    assert_ne!(derive(&key, Some("team/dev")).unwrap(), derive(&key, Some("team/other")).unwrap());
    assert_eq!(derive(&key, None).unwrap(), key);
    assert!(derive("hunter2", Some("team/dev")).is_err());
}
