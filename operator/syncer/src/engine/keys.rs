//! Generates the keys of `podCertificate` projections, each with the PKCS #10 request that proves its possession.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use p521::ecdsa::signature::Signer;
use p521::ecdsa::{DerSignature, SigningKey};
use p521::elliptic_curve::Generate;
use parking_lot::Mutex;
use rcgen::{CertificateParams, DistinguishedName, PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384};
use rsa::pkcs8::EncodePrivateKey;
use sublet_core::sync::KeyPair;

/// These take about a millisecond or less. An RSA key takes seconds.
const QUICK: [&str; 3] = ["ECDSAP256", "ECDSAP384", "ED25519"];
/// What precedes the seed in version 1 of PKCS #8. ring writes version 2, which older releases of OpenSSL cannot read.
const ED25519_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
/// The DER of the `AlgorithmIdentifier` of a P-521 key, and of ECDSA with SHA-512.
const P521_KEY: &[u8] = b"\x30\x10\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x05\x2b\x81\x04\x00\x23";
const ECDSA_SHA512: &[u8] = b"\x30\x0a\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x04";
const BIT_STRING: u8 = 0x03;
const SEQUENCE: u8 = 0x30;

/// Slow keys are generated one at a time, on a thread that no plan waits for.
#[derive(Default)]
pub struct Keys(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    is_busy: bool,
    /// By key type.
    ready: HashMap<String, KeyPair>,
}

impl Keys {
    /// A key that no one else is given. `None` means to ask again later.
    pub fn take(&self, key_type: &str) -> Option<KeyPair> {
        if QUICK.contains(&key_type) {
            return generate_or_log(key_type);
        }
        let mut state = self.0.lock();
        let ready = state.ready.remove(key_type);
        if ready.is_none() && !state.is_busy {
            let (shared, key_type) = (self.0.clone(), key_type.to_owned());
            let thread = std::thread::Builder::new().name("keys".into()).spawn(move || {
                let pair = generate_or_log(&key_type);
                let mut state = shared.lock();
                state.ready.extend(pair.map(|pair| (key_type, pair)));
                state.is_busy = false;
            });
            state.is_busy = thread.inspect_err(|error| tracing::warn!(%error, "cannot start a thread")).is_ok();
        }
        ready
    }
}

fn generate_or_log(key_type: &str) -> Option<KeyPair> {
    generate(key_type).inspect_err(|error| tracing::warn!(key_type, %error, "cannot generate a key")).ok()
}

fn generate(key_type: &str) -> Result<KeyPair> {
    let private_key = match key_type {
        "RSA3072" => generate_rsa(3072)?,
        "RSA4096" => generate_rsa(4096)?,
        "ECDSAP256" => rcgen::KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?.serialize_der(),
        "ECDSAP384" => rcgen::KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384)?.serialize_der(),
        "ECDSAP521" => return generate_p521(),
        "ED25519" => [ED25519_PREFIX, rand::random::<[u8; 32]>().as_slice()].concat(),
        _ => bail!("the key type is unknown"),
    };
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    let stub_request = params.serialize_request(&rcgen::KeyPair::try_from(private_key.as_slice())?)?.der().to_vec();
    Ok(KeyPair { private_key, stub_request })
}

fn pkcs8(key: &impl EncodePrivateKey) -> Result<Vec<u8>> {
    Ok(key.to_pkcs8_der().map_err(|error| anyhow!("{error}"))?.as_bytes().to_vec())
}

/// ring signs with an RSA key, but generates none.
fn generate_rsa(bits: usize) -> Result<Vec<u8>> {
    pkcs8(&rsa::PrivateKey::new(&mut rand::rng(), bits).map_err(|error| anyhow!("{error}"))?)
}

/// ring lacks this curve, so rcgen cannot write the request.
fn generate_p521() -> Result<KeyPair> {
    let key = SigningKey::generate_from_rng(&mut rand::rng());
    let point = key.verifying_key().to_sec1_point(false);
    let public_key = der(SEQUENCE, &[P521_KEY, &der(BIT_STRING, &[b"\0", point.as_bytes()])?])?;
    // The version 0, an empty subject, the key, and no attributes.
    let info = der(SEQUENCE, &[b"\x02\x01\x00", b"\x30\x00", &public_key, b"\xa0\x00"])?;
    let signature: DerSignature = key.sign(&info);
    let stub_request = der(SEQUENCE, &[&info, ECDSA_SHA512, &der(BIT_STRING, &[b"\0", signature.as_bytes()])?])?;
    Ok(KeyPair { private_key: pkcs8(&key)?, stub_request })
}

fn der(tag: u8, parts: &[&[u8]]) -> Result<Vec<u8>> {
    let content = parts.concat();
    let mut encoded = match u16::try_from(content.len())?.to_be_bytes() {
        [0, short] if short < 0x80 => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    encoded.extend(content);
    Ok(encoded)
}

#[cfg(test)]
mod tests {
    use p521::ecdsa::signature::Verifier;
    use rcgen::PublicKeyData;
    use rsa::pkcs8::DecodePrivateKey;
    use x509_parser::prelude::{FromDer, X509CertificationRequest};

    use super::*;

    #[test]
    fn a_request_is_signed_by_its_key() {
        for key_type in QUICK.into_iter().chain(["RSA3072"]) {
            let pair = generate(key_type).unwrap();
            let (_, request) = X509CertificationRequest::from_der(&pair.stub_request).unwrap();
            request.verify_signature().unwrap();
            let key = rcgen::KeyPair::try_from(pair.private_key.as_slice()).unwrap();
            assert_eq!(request.certification_request_info.subject_pki.raw, key.subject_public_key_info(), "{key_type}");
        }
    }

    #[test]
    fn a_slow_key_is_not_waited_for_and_is_given_out_once() {
        let keys = Keys::default();
        assert!(keys.take("ECDSAP521").is_none());
        while keys.0.lock().is_busy {
            std::thread::yield_now();
        }
        let pair = keys.take("ECDSAP521").unwrap();
        assert!(keys.0.lock().ready.is_empty());

        let (rest, request) = X509CertificationRequest::from_der(&pair.stub_request).unwrap();
        assert_eq!(rest.len(), 0);
        let (info, key) = (&request.certification_request_info, SigningKey::from_pkcs8_der(&pair.private_key).unwrap());
        assert_eq!(&*info.subject_pki.subject_public_key.data, key.verifying_key().to_sec1_point(false).as_bytes());
        let signature = DerSignature::from_bytes(&request.signature_value.data).unwrap();
        key.verifying_key().verify(info.raw, &signature).unwrap();
    }
}
