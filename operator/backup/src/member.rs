//! Reads the data of an etcd member that is stopped, so that it needs neither a quorum nor an etcd that starts.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::task::DATABASE;

/// Every tenant has this key, and the database holds keys as they are.
const LANDMARK: &[u8] = b"/registry/namespaces/kube-system";
const CHUNK: usize = 1 << 16;

/// The database on a member's PV, unless it has none of a tenant's objects. A member that never joined has an empty one.
pub fn database(volume: &Path) -> io::Result<Option<File>> {
    let mut file = match File::open(volume.join(DATABASE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let (mut chunk, mut recent) = (vec![0; CHUNK], Vec::<u8>::new());
    while !recent.windows(LANDMARK.len()).any(|bytes| bytes == LANDMARK) {
        let length = file.read(&mut chunk)?;
        if length == 0 {
            return Ok(None);
        }
        recent = [&recent[recent.len().saturating_sub(LANDMARK.len())..], &chunk[..length]].concat();
    }
    file.rewind()?;
    Ok(Some(file))
}

/// A snapshot is the database, and then its SHA-256.
pub fn write_snapshot(mut database: File, snapshot: &mut dyn Write) -> io::Result<()> {
    let (mut chunk, mut checksum) = (vec![0; CHUNK], Sha256::new());
    loop {
        let length = database.read(&mut chunk)?;
        if length == 0 {
            return snapshot.write_all(&checksum.finalize()[..]);
        }
        checksum.update(&chunk[..length]);
        snapshot.write_all(&chunk[..length])?;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_database_with_a_tenants_objects_becomes_a_snapshot() {
        let volume = std::env::temp_dir().join(format!("sublet-member-{}", std::process::id()));
        let (path, mut bytes) = (volume.join(DATABASE), vec![0_u8; 3 * CHUNK]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        assert!(database(&volume).unwrap().is_none());
        fs::write(&path, &bytes).unwrap();
        assert!(database(&volume).unwrap().is_none());

        // Across two reads.
        bytes[CHUNK - 5..][..LANDMARK.len()].copy_from_slice(LANDMARK);
        fs::write(&path, &bytes).unwrap();
        let mut snapshot = Vec::<u8>::new();
        write_snapshot(database(&volume).unwrap().unwrap(), &mut snapshot).unwrap();
        assert_eq!(snapshot, [&bytes[..], &Sha256::digest(&bytes)[..]].concat());
        fs::remove_dir_all(&volume).unwrap();
    }
}
