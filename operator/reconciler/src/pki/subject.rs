//! Kubernetes reads each group from an organization of the subject, and rcgen's names hold only one.

use rcgen::{Error, KeyPair, SigningKey};
use yasna::models::ObjectIdentifier;

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];
const ORGANIZATION: [u64; 4] = [2, 5, 4, 10];
/// Among the fields of a `TBSCertificate`.
const SUBJECT: usize = 5;

fn fields(sequence: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    #[expect(clippy::redundant_closure_for_method_calls, reason = "the method is not general over its lifetimes")]
    let fields = yasna::parse_der(sequence, |reader| reader.collect_sequence_of(|field| field.read_der()));
    fields.map_err(|_| Error::CouldNotParseCertificate)
}

fn sequence(fields: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|items| fields.iter().for_each(|field| items.next().write_der(field)));
    })
}

fn attribute(kind: &[u64], text: &str) -> Vec<u8> {
    let kind = yasna::construct_der(|writer| writer.write_oid(&ObjectIdentifier::from_slice(kind)));
    let pair = sequence(&[kind, yasna::construct_der(|writer| writer.write_utf8_string(text))]);
    yasna::construct_der(|writer| writer.write_set(|set| set.next().write_der(&pair)))
}

/// A certificate that rcgen has made, with this subject and signed again, as PEM.
pub fn replace(certificate: &[u8], user: &str, groups: &[String], issuer: &KeyPair) -> Result<String, Error> {
    let [body, algorithm, _] = <[_; 3]>::try_from(fields(certificate)?).map_err(|_| Error::CouldNotParseCertificate)?;
    let names = groups.iter().map(|group| attribute(&ORGANIZATION, group)).chain([attribute(&COMMON_NAME, user)]);
    let mut body = fields(&body)?;
    *body.get_mut(SUBJECT).ok_or(Error::CouldNotParseCertificate)? = sequence(&names.collect::<Vec<_>>());
    let body = sequence(&body);
    let signature = issuer.sign(&body)?;
    let signature = yasna::construct_der(|writer| writer.write_bitvec_bytes(&signature, signature.len() * 8));
    let pem = pem::Pem::new("CERTIFICATE", sequence(&[body, algorithm, signature]));
    Ok(pem::encode_config(&pem, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF)))
}
