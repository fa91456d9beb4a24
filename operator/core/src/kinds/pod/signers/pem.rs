//! PEM as a kubelet writes it: no headers, and no text between blocks.

use pem::{EncodeConfig, LineEnding, Pem};

pub const CERTIFICATE: &str = "CERTIFICATE";

pub fn encode(label: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(label, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

/// The DER of each certificate, in order. Text that is not PEM has none.
pub fn certificates(text: &str) -> Vec<Vec<u8>> {
    let blocks = pem::parse_many(text).unwrap_or_default().into_iter();
    blocks.filter(|block| block.tag() == CERTIFICATE).map(Pem::into_contents).collect()
}
