//! PEM as a kubelet writes it: 64 columns, no headers, and no text between blocks.

use base64::prelude::{BASE64_STANDARD, Engine};

pub const CERTIFICATE: &str = "CERTIFICATE";

pub fn encode(label: &str, der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}

/// The DER of each certificate, in order.
pub fn certificates(text: &str) -> Vec<Vec<u8>> {
    let (mut found, mut block) = (Vec::new(), None::<String>);
    for line in text.lines().map(str::trim_end) {
        match line {
            "-----BEGIN CERTIFICATE-----" => block = Some(String::new()),
            "-----END CERTIFICATE-----" => {
                found.extend(block.take().and_then(|block| BASE64_STANDARD.decode(block).ok()));
            }
            _ => {
                let is_header = line.contains(':');
                if let Some(block) = block.as_mut().filter(|_| !is_header) {
                    block.extend(line.split_whitespace());
                }
            }
        }
    }
    found
}
