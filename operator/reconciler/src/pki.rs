//! Keys and certificates, as the PEM entries of Secrets.

mod subject;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SubjectPublicKeyInfo,
};
use sublet_runtime::api::Credentials;
use time::OffsetDateTime;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;
use x509_parser::pem::parse_x509_pem;

pub const YEAR: Duration = Duration::from_hours(365 * 24);
pub const CA_LIFETIME: Duration = YEAR.saturating_mul(30);
/// Certificates are valid from a little before they are made, for clocks that lag.
const BACKDATING: Duration = Duration::from_mins(5);
/// How many generations of a CA a client may have missed.
const LONGEST_CHAIN: usize = 4;
/// The shortest and the longest lifetime that a class can set, in seconds.
const LIFETIMES: (u64, u64) = (30, 315_360_000);
/// More than the operator puts in a Secret. Whoever can add others must not keep it verifying signatures.
const MOST_CERTIFICATES: usize = 32;

pub type Error = rcgen::Error;

/// The entries of a Secret. The certificate `NAME` is the two entries `NAME.crt` and `NAME.key`.
#[derive(Clone, Default, PartialEq)]
pub struct Keys(pub BTreeMap<String, String>);

/// A certificate that is wanted.
pub struct Leaf<'a> {
    pub name: &'a str,
    pub ca: &'a str,
    pub user: &'a str,
    pub group: Option<&'a str>,
    /// A server's hostnames and IPs.
    pub hosts: Vec<String>,
}

impl<'a> Leaf<'a> {
    pub fn client(name: &'a str, ca: &'a str, user: &'a str, group: Option<&'a str>) -> Self {
        Self { name, ca, user, group, hosts: Vec::new() }
    }

    pub fn server(name: &'a str, ca: &'a str, hosts: Vec<String>) -> Self {
        Self { name, ca, user: name, group: None, hosts }
    }
}

/// What a certificate that is due for renewal was issued with.
struct Due {
    ca: String,
    user: String,
    group: Option<String>,
    hosts: Vec<String>,
    lifetime: Duration,
}

fn params(user: &str, hosts: Vec<String>, now: Timestamp, lifetime: Duration) -> Result<CertificateParams, Error> {
    let at = |time: Timestamp| OffsetDateTime::from_unix_timestamp(time.as_second()).map_err(|_| Error::Time);
    let mut params = CertificateParams::new(hosts)?;
    (params.not_before, params.not_after) = (at(now - BACKDATING)?, at(now + lifetime)?);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, user);
    Ok(params)
}

fn ca_params(name: &str, now: Timestamp) -> Result<CertificateParams, Error> {
    // The timestamp distinguishes a CA from its successor, where both are trusted.
    let mut params = params(&format!("sublet-{name}@{}", now.as_second()), Vec::new(), now, CA_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

/// The certificates in PEM text, one by one.
pub fn certificates(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive("-----END CERTIFICATE-----\n")
}

/// rcgen's default is P-384, whose handshakes and tokens cost many times as much.
fn new_key() -> Result<KeyPair, Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

impl Keys {
    pub fn of(secret: Option<Secret>) -> Self {
        let entries = secret.into_iter().filter_map(|secret| secret.data).flatten();
        Self(entries.filter_map(|(name, bytes)| Some((name, String::from_utf8(bytes.0).ok()?))).collect())
    }

    /// As a Secret's `data`.
    pub fn data(&self) -> BTreeMap<String, ByteString> {
        self.0.iter().map(|(name, text)| (name.clone(), ByteString(text.clone().into_bytes()))).collect()
    }

    pub fn base64(&self, name: &str) -> String {
        BASE64_STANDARD.encode(self.get(name))
    }

    /// The client certificate `name`, with the CA that verifies the server.
    pub fn credentials(&self, ca: &str, name: &str) -> Credentials {
        let [certificate, key] = ["crt", "key"].map(|ending| self.get(&format!("{name}.{ending}")).to_owned());
        Credentials { authority: self.get(ca).to_owned(), certificate, key }
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn set(&mut self, name: &str, text: impl Into<String>) {
        self.0.insert(name.to_owned(), text.into());
    }

    /// Adds a CA, unless there is one of this name.
    pub fn ensure_ca(&mut self, name: &str, now: Timestamp) -> Result<(), Error> {
        if !self.0.contains_key(&format!("{name}.crt")) {
            let params = ca_params(name, now)?;
            let key = new_key()?;
            self.set(&format!("{name}.crt"), params.self_signed(&key)?.pem());
            self.set(&format!("{name}.key"), key.serialize_pem());
        }
        Ok(())
    }

    /// Adds the CA `next-NAME`. Its `.chain` is cross-signed by its predecessors, for the many clients that read their
    /// CA only once.
    pub fn add_successor(&mut self, name: &str, now: Timestamp) -> Result<(), Error> {
        let (mut params, key) = (ca_params(name, now)?, new_key()?);
        self.set(&format!("next-{name}.crt"), params.self_signed(&key)?.pem());
        self.set(&format!("next-{name}.key"), key.serialize_pem());
        params.use_authority_key_identifier_extension = true;
        let mut chain = params.signed_by(&key, &self.issuer(name)?)?.pem();
        chain.extend(certificates(self.get(&format!("{name}.chain"))).take(LONGEST_CHAIN - 1));
        self.set(&format!("next-{name}.chain"), chain);
        Ok(())
    }

    /// A client certificate for someone else's key, which is PEM.
    pub fn certify(
        &self,
        ca: &str,
        public_key: &str,
        user: &str,
        groups: &[String],
        from: Timestamp,
        lifetime: Duration,
    ) -> Result<String, Error> {
        let (issuer, mut params) = (self.issuer(ca)?, params(user, Vec::new(), from, lifetime)?);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let draft = params.signed_by(&SubjectPublicKeyInfo::from_pem(public_key)?, &issuer)?;
        subject::replace(draft.der(), user, groups, issuer.key())
    }

    fn issuer(&self, name: &str) -> Result<Issuer<'static, KeyPair>, Error> {
        let key = KeyPair::from_pem(self.get(&format!("{name}.key")))?;
        Issuer::from_ca_cert_pem(self.get(&format!("{name}.crt")), key)
    }

    /// When the first of the certificates expires, in seconds since 1970.
    pub fn first_expiry(&self) -> Option<i64> {
        let expiry = |text: &String| {
            let pem = parse_x509_pem(text.as_bytes()).ok()?.1;
            let certificate = pem.parse_x509().ok()?;
            Some(certificate.validity().not_after.timestamp())
        };
        self.0.values().filter_map(expiry).min()
    }

    /// Adds `NAME.key` and `NAME.pub`, unless they are there.
    pub fn ensure_key_pair(&mut self, name: &str) -> Result<(), Error> {
        if !self.0.contains_key(&format!("{name}.key")) {
            let key = new_key()?;
            self.set(&format!("{name}.pub"), key.public_key_pem());
            self.set(&format!("{name}.key"), key.serialize_pem());
        }
        Ok(())
    }

    /// Adds 32 random bytes as base64, unless there is an entry of this name.
    pub fn ensure_random(&mut self, name: &str) {
        self.0.entry(name.to_owned()).or_insert_with(|| BASE64_STANDARD.encode(rand::random::<[u8; 32]>()));
    }

    /// Adds a certificate: the one in `earlier` if that is right and has a third of its lifetime left, or else a new
    /// one.
    pub fn issue(
        &mut self,
        leaf: &Leaf<'_>,
        cas: &Self,
        earlier: &Self,
        now: Timestamp,
        lifetime: Duration,
    ) -> Result<(), Error> {
        let (certificate, key) = (format!("{}.crt", leaf.name), format!("{}.key", leaf.name));
        let ca = cas.get(&format!("{}.crt", leaf.ca));
        if is_good(earlier.get(&certificate), earlier.get(&key), leaf, ca, now, lifetime) == Some(true) {
            self.set(&certificate, earlier.get(&certificate));
            self.set(&key, earlier.get(&key));
            return Ok(());
        }
        let issuer = cas.issuer(leaf.ca)?;
        let mut params = params(leaf.user, leaf.hosts.clone(), now, lifetime)?;
        leaf.group.into_iter().for_each(|group| params.distinguished_name.push(DnType::OrganizationName, group));
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.extended_key_usages.extend((!leaf.hosts.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth));
        params.use_authority_key_identifier_extension = true;
        let pair = new_key()?;
        self.set(&certificate, params.signed_by(&pair, &issuer)?.pem());
        self.set(&key, pair.serialize_pem());
        Ok(())
    }

    /// These entries, with each certificate that has less than a third of its lifetime left issued again as it was, if
    /// `is_allowed`. A kubeconfig among them gets the new one.
    pub fn renewed(&self, cas: &Self, now: Timestamp, is_allowed: impl Fn(&Leaf<'_>) -> bool) -> Result<Self, Error> {
        let mut keys = self.clone();
        for name in self.certificate_names().take(MOST_CERTIFICATES) {
            let Some(Due { ca, user, group, hosts, lifetime }) = self.due(name, cas, now) else { continue };
            let leaf = Leaf { name, ca: &ca, user: &user, group: group.as_deref(), hosts };
            if !is_allowed(&leaf) {
                continue;
            }
            keys.issue(&leaf, cas, &Self::default(), now, lifetime)?;
            let (certificate, key) = (format!("{name}.crt"), format!("{name}.key"));
            let mut chain = keys.get(&certificate).to_owned();
            chain.extend(certificates(self.get(&certificate)).skip(1));
            keys.set(&certificate, chain);
            for entry in [certificate, key] {
                let (old, new) = (self.base64(&entry), keys.base64(&entry));
                for text in keys.0.values_mut() {
                    *text = text.replace(&old, &new);
                }
            }
        }
        Ok(keys)
    }

    /// Of the certificates whose keys are here.
    fn certificate_names(&self) -> impl Iterator<Item = &str> {
        let names = self.0.keys().filter_map(|entry| entry.strip_suffix(".crt"));
        names.filter(|name| self.0.contains_key(&format!("{name}.key")))
    }

    /// The Secret may be one that the tenant's admin can edit. So a certificate counts only with its own key, and the
    /// signature of one of `cas`: then renewing it grants nothing new.
    fn due(&self, name: &str, cas: &Self, now: Timestamp) -> Option<Due> {
        let [text, key] = ["crt", "key"].map(|ending| self.get(&format!("{name}.{ending}")));
        let pem = parse_x509_pem(text.as_bytes()).ok()?.1;
        let certificate = pem.parse_x509().ok()?;
        let (start, end) =
            (certificate.validity().not_before.timestamp(), certificate.validity().not_after.timestamp());
        let seconds = u64::try_from(end - start).ok()?.saturating_sub(BACKDATING.as_secs());
        let lifetime = Duration::from_secs(seconds.clamp(LIFETIMES.0, LIFETIMES.1));
        if certificate.is_ca() || end >= (now + lifetime / 3).as_second() || !has_key(&certificate, key) {
            return None;
        }
        let ca = cas.certificate_names().find(|ca| is_signed(&certificate, cas.get(&format!("{ca}.crt"))))?;
        let subject = certificate.subject();
        let user = subject.iter_common_name().next()?.as_str().ok()?.to_owned();
        let group = subject.iter_organization().next().and_then(|group| group.as_str().ok()).map(str::to_owned);
        let hosts = hosts_of(&certificate)?.into_iter().collect();
        Some(Due { ca: ca.to_owned(), user, group, hosts, lifetime })
    }
}

fn hosts_of(certificate: &X509Certificate<'_>) -> Option<BTreeSet<String>> {
    let host = |name: &GeneralName<'_>| match name {
        GeneralName::DNSName(name) => Some((*name).to_owned()),
        GeneralName::IPAddress(bytes) => {
            let address = <[u8; 4]>::try_from(*bytes)
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    };
    let names = certificate.subject_alternative_name().ok()?;
    Some(names.iter().flat_map(|names| &names.value.general_names).filter_map(host).collect())
}

fn has_key(certificate: &X509Certificate<'_>, key: &str) -> bool {
    KeyPair::from_pem(key).is_ok_and(|key| *certificate.public_key().subject_public_key.data == *key.public_key_raw())
}

fn is_signed(certificate: &X509Certificate<'_>, ca: &str) -> bool {
    let Ok((_, pem)) = parse_x509_pem(ca.as_bytes()) else { return false };
    pem.parse_x509().is_ok_and(|ca| certificate.verify_signature(Some(ca.public_key())).is_ok())
}

fn is_good(
    certificate: &str,
    key: &str,
    leaf: &Leaf<'_>,
    ca: &str,
    now: Timestamp,
    lifetime: Duration,
) -> Option<bool> {
    let pem = parse_x509_pem(certificate.as_bytes()).ok()?.1;
    let certificate = pem.parse_x509().ok()?;
    let hosts = hosts_of(&certificate)?;
    let end = Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()?;
    Some(
        (now + lifetime / 3..=now + lifetime + BACKDATING).contains(&end)
            && hosts == leaf.hosts.iter().cloned().collect()
            && certificate.subject().iter_common_name().any(|name| name.as_str() == Ok(leaf.user))
            && has_key(&certificate, key)
            && is_signed(&certificate, ca),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ca_cross_signs_its_successor() {
        let (mut keys, now) = (Keys::default(), Timestamp::from_second(1_800_000_000).unwrap());
        keys.ensure_ca("ca", now).unwrap();
        keys.add_successor("ca", now + YEAR).unwrap();
        let pems =
            ["ca.crt", "next-ca.crt", "next-ca.chain"].map(|name| parse_x509_pem(keys.get(name).as_bytes()).unwrap().1);
        let [old, new, link] = [0, 1, 2].map(|index: usize| pems[index].parse_x509().unwrap());
        assert!(link.verify_signature(Some(old.public_key())).is_ok() && link.is_ca());
        assert_eq!(link.subject().as_raw(), new.subject().as_raw());
        assert_eq!(link.public_key().raw, new.public_key().raw);
        assert_eq!(keys.first_expiry(), Some((now + CA_LIFETIME).as_second()));
    }

    #[test]
    fn a_certificate_is_renewed_as_it_was_and_only_with_its_own_key_and_a_known_ca() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let (mut cas, mut others, mut keys, late) = (Keys::default(), Keys::default(), Keys::default(), now + YEAR);
        cas.ensure_ca("ca", now).unwrap();
        others.ensure_ca("ca", now).unwrap();
        let leaf = Leaf { name: "tls", ca: "ca", user: "u", group: Some("g"), hosts: vec!["fd00::1".into()] };
        keys.issue(&leaf, &cas, &Keys::default(), now, YEAR).unwrap();
        keys.set("tls.crt", [keys.get("tls.crt"), others.get("ca.crt")].concat());

        let renewed = keys.renewed(&cas, late, |_| true).unwrap();
        let due = renewed.due("tls", &cas, late + YEAR).unwrap();
        assert_eq!((due.user.as_str(), due.group.as_deref(), due.lifetime), ("u", Some("g"), YEAR));
        assert_eq!((due.hosts, renewed.first_expiry()), (leaf.hosts, Some((late + YEAR).as_second())));
        assert!(renewed.get("tls.crt").ends_with(others.get("ca.crt")), "the chain is lost");

        let mut wrong_key = keys.clone();
        wrong_key.set("tls.key", others.get("ca.key"));
        assert!(wrong_key.renewed(&cas, late, |_| true).unwrap() == wrong_key);
        assert!(keys.renewed(&others, late, |_| true).unwrap() == keys);
        assert!(keys.renewed(&cas, late, |_| false).unwrap() == keys);
        assert!(keys.renewed(&cas, now + YEAR / 2, |_| true).unwrap() == keys);
    }

    #[test]
    fn a_certificate_is_kept_until_it_is_old_wrong_or_of_another_ca() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let new_ca = || {
            let mut keys = Keys::default();
            keys.ensure_ca("ca", now).unwrap();
            keys
        };
        let issue = |ca: &Keys, earlier: &Keys, host: &str, now| {
            let leaf = Leaf { name: "tls", ca: "ca", user: "u", group: None, hosts: vec!["a.svc".into(), host.into()] };
            let mut keys = Keys::default();
            keys.issue(&leaf, ca, earlier, now, YEAR).unwrap();
            keys
        };
        let ca = new_ca();
        let first = issue(&ca, &Keys::default(), "fd00::1", now);
        assert!(issue(&ca, &first, "fd00::1", now + YEAR / 2) == first);
        let mut wrong_key = first.clone();
        wrong_key.set("tls.key", ca.get("ca.key"));
        for renewed in [
            issue(&ca, &first, "fd00::1", now + YEAR * 3 / 4),
            issue(&ca, &first, "fd00::1", now + YEAR * 2),
            issue(&ca, &first, "10.0.0.1", now),
            issue(&new_ca(), &first, "fd00::1", now),
            issue(&ca, &wrong_key, "fd00::1", now),
        ] {
            assert_ne!(renewed.get("tls.crt"), first.get("tls.crt"));
        }
    }
}
