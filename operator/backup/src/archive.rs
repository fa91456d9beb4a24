//! The file of a backup, which is a stored format: an [age](https://age-encryption.org/v1) file with the key as its
//! passphrase. It holds a line of text, and then the payload: etcd's snapshot, or the keys of a prefix.

use std::io::{BufRead, BufReader, Read, Write};

use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, Encryptor, scrypt};
use anyhow::Result;

use crate::invalid::{FOREIGN, Invalid, WRONG_KEY, on_read};
use crate::legacy;

/// The key is random and needs no stretching. This much of scrypt takes 1 MiB.
const WORK_FACTOR: u8 = 10;
/// Enough for a file that an admin has encrypted again with `age`.
const LARGEST_WORK_FACTOR: u8 = 18;
const SHORTEST_KEY: usize = 32;

pub fn passphrase(key: &str) -> Result<&str, Invalid> {
    Some(key.trim())
        .filter(|key| key.len() >= SHORTEST_KEY)
        .ok_or(Invalid("the key must be 32 or more random characters"))
}

/// Starts a file with its first line. The snapshot is to be written to the result, which is then to be finished.
pub fn encrypt<W: Write>(key: &str, first_line: &str, file: W) -> Result<StreamWriter<W>> {
    let mut recipient = scrypt::Recipient::new(passphrase(key)?.into());
    recipient.set_work_factor(WORK_FACTOR);
    let mut writer = Encryptor::with_recipients([&recipient as _].into_iter())?.wrap_output(file)?;
    writeln!(writer, "{first_line}")?;
    Ok(writer)
}

/// Reads a whole file of either format. Writes the snapshot to `snapshot`, and returns what came before it.
pub fn decrypt(key: &str, file: impl Read, snapshot: &mut impl Write) -> Result<Vec<u8>> {
    decrypt_within(LARGEST_WORK_FACTOR, key, file, snapshot, u64::MAX)
}

/// What comes before a file's snapshot, which is not read.
pub fn first_line(key: &str, file: impl Read) -> Result<Vec<u8>> {
    decrypt_within(LARGEST_WORK_FACTOR, key, file, &mut std::io::sink(), 0)
}

/// The first line of what [`encrypt`] wrote. The operator calls this, so a forged header must not cost it more memory.
pub fn decrypt_line(key: &str, file: &[u8]) -> Result<Vec<u8>> {
    decrypt_within(WORK_FACTOR, key, file, &mut std::io::sink(), u64::MAX)
}

fn decrypt_within(
    work_factor: u8,
    key: &str,
    mut file: impl Read,
    snapshot: &mut impl Write,
    limit: u64,
) -> Result<Vec<u8>> {
    let (key, mut magic) = (passphrase(key)?, [0; legacy::MAGIC.len()]);
    file.read_exact(&mut magic).map_err(on_read)?;
    let file = magic.chain(file);
    if magic == *legacy::MAGIC {
        return legacy::decrypt(key, file, snapshot);
    }
    let mut identity = scrypt::Identity::new(key.into());
    identity.set_max_work_factor(work_factor);
    let content = Decryptor::new(file).and_then(|decryptor| decryptor.decrypt([&identity as _].into_iter()));
    let mut content = BufReader::new(content.map_err(|error| match error {
        DecryptError::Io(error) => on_read(error),
        DecryptError::InvalidHeader | DecryptError::UnknownFormat => FOREIGN.into(),
        _ => WRONG_KEY.into(),
    })?);
    let mut first_line = Vec::new();
    content.by_ref().take(1 << 20).read_until(b'\n', &mut first_line).map_err(on_read)?;
    std::io::copy(&mut content.take(limit), snapshot).map_err(on_read)?;
    Ok(first_line.trim_ascii_end().to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "0123456789abcdef0123456789abcdef";
    /// Written from the description in `legacy.rs` by another implementation.
    const LEGACY: &[u8] = include_bytes!("golden.sublet");

    fn open(key: &str, file: &[u8]) -> Result<(serde_json::Value, Vec<u8>), Invalid> {
        let mut snapshot = Vec::new();
        let manifest = decrypt(key, file, &mut snapshot).map_err(|error| error.downcast::<Invalid>().unwrap())?;
        Ok((serde_json::from_slice(&manifest).unwrap(), snapshot))
    }

    fn written(snapshot: &[u8]) -> Vec<u8> {
        let mut writer = encrypt(KEY, r#"{"origin":{"cluster":"team/dev"}}"#, Vec::new()).unwrap();
        writer.write_all(snapshot).unwrap();
        writer.finish().unwrap()
    }

    #[test]
    fn a_file_of_either_format_opens_with_its_key_however_that_was_saved() {
        for file in [LEGACY, &written(b"an etcd snapshot")] {
            let (manifest, snapshot) = open(&format!("{KEY}\r\n"), file).unwrap();
            assert_eq!(
                (manifest["origin"]["cluster"].as_str(), &snapshot[..]),
                (Some("team/dev"), &b"an etcd snapshot"[..])
            );
            assert_eq!(open(&KEY.replace('0', "1"), file), Err(WRONG_KEY));
        }
        assert!(encrypt("hunter2", "", Vec::new()).is_err());
    }

    #[test]
    fn only_a_job_spends_more_on_scrypt_than_sublet_asks_for() {
        let mut recipient = scrypt::Recipient::new(KEY.into());
        recipient.set_work_factor(WORK_FACTOR + 1);
        let file = age::encrypt(&recipient, b"line").unwrap();
        assert_eq!(decrypt(KEY, &file[..], &mut Vec::new()).unwrap(), b"line");
        assert!(decrypt_line(KEY, &file).is_err());
    }

    #[test]
    fn a_file_that_is_changed_cut_or_extended_anywhere_is_refused() {
        for (file, step) in [(LEGACY, 1), (&written(&vec![9; 70_000])[..], 7001), (&written(b"")[..], 11)] {
            for index in (0..file.len()).step_by(step) {
                let mut changed = file.to_vec();
                changed[index] ^= 1;
                assert!(open(KEY, &changed).is_err() && open(KEY, &file[..index]).is_err(), "{index}");
            }
            assert!(open(KEY, &[file, b"more"].concat()).is_err());
        }
    }
}
