//! Reads the keys of an etcd snapshot, a page at a time. The snapshot is a bbolt database, whose bucket `key` has every
//! revision since the last compaction, in order. etcd's own tools can read one only by serving it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

use super::protobuf::Message;
use crate::invalid::Invalid;

const MALFORMED: Invalid = Invalid("the snapshot in the file cannot be read");
const MAGIC: u64 = 0xED0C_DAED;
/// The size of a page's header, of each of its elements, and of a bucket's header.
const HEADER: usize = 16;
const BRANCH: u64 = 1;
/// A page grows to hold its values, of which etcd takes none above a few MiB.
const LARGEST_PAGE: u64 = 64 << 20;
const DEEPEST: usize = 32;
/// A revision of this length has the mark of a deletion.
const TOMBSTONE: usize = 18;

type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<()>;

struct Database<'a> {
    file: &'a File,
    page_size: u64,
}

/// Gives each key with its value, or with none where it was deleted. The last one counts.
pub fn scan(file: &File, mut visit: impl FnMut(&[u8], Option<&[u8]>) -> Result<()>) -> Result<()> {
    let page_size = number(&meta(file, 0)?, 8, 4)?;
    // A transaction writes one of two meta pages, so a member that was killed may have left one torn.
    let metas = [meta(file, 0)?, meta(file, page_size)?];
    let is_whole = |meta: &&[u8; 64]| number(*meta, 0, 4) == Ok(MAGIC) && number(*meta, 56, 8) == Ok(fnv(&meta[..56]));
    let newest = metas.iter().filter(is_whole).max_by_key(|meta| number(*meta, 48, 8).ok()).ok_or(MALFORMED)?;
    let (database, mut bucket) = (Database { file, page_size }, Vec::new());
    database.walk(&database.page(number(newest, 16, 8)?)?, 0, &mut |name, value| {
        if name == b"key" {
            value.clone_into(&mut bucket);
        }
        Ok(())
    })?;
    // A small bucket has its page inline.
    let root = match number(&bucket, 0, 8)? {
        0 => bucket.get(HEADER..).ok_or(MALFORMED)?.to_vec(),
        id => database.page(id)?,
    };
    database.walk(&root, 0, &mut |revision, value| {
        let pair = Message::parse(value).ok_or(MALFORMED)?;
        visit(pair.bytes(1), (revision.len() != TOMBSTONE).then(|| pair.bytes(5)))
    })
}

fn meta(file: &File, offset: u64) -> Result<[u8; 64]> {
    let mut meta = [0; 64];
    file.read_exact_at(&mut meta, offset + HEADER as u64).map_err(|_| MALFORMED)?;
    Ok(meta)
}

fn fnv(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |sum, byte| (sum ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3))
}

/// Little-endian, as on every platform that Sublet is built for.
fn number(bytes: &[u8], offset: usize, length: usize) -> Result<u64, Invalid> {
    let bytes = bytes.get(offset..offset + length).ok_or(MALFORMED)?;
    Ok(bytes.iter().rev().fold(0, |sum, byte| (sum << 8) | u64::from(*byte)))
}

impl Database<'_> {
    fn page(&self, id: u64) -> Result<Vec<u8>> {
        let (offset, mut header) = (id.checked_mul(self.page_size).ok_or(MALFORMED)?, [0; HEADER]);
        self.file.read_exact_at(&mut header, offset).map_err(|_| MALFORMED)?;
        let size = (number(&header, 12, 4)? + 1).saturating_mul(self.page_size);
        ensure!(size <= LARGEST_PAGE, MALFORMED);
        let mut page = vec![0; usize::try_from(size)?];
        self.file.read_exact_at(&mut page, offset).map_err(|_| MALFORMED)?;
        Ok(page)
    }

    fn walk(&self, page: &[u8], depth: usize, visit: Visit<'_>) -> Result<()> {
        ensure!(depth < DEEPEST, MALFORMED);
        for index in 0..usize::try_from(number(page, 10, 2)?)? {
            let element = page.get(HEADER * (index + 1)..).ok_or(MALFORMED)?;
            if number(page, 8, 2)? == BRANCH {
                self.walk(&self.page(number(element, 8, 8)?)?, depth + 1, visit)?;
                continue;
            }
            let size = |offset| anyhow::Ok(usize::try_from(number(element, offset, 4)?)?);
            let pair = element.get(size(4)?..).and_then(|rest| rest.split_at_checked(size(8).ok()?));
            let (key, rest) = pair.ok_or(MALFORMED)?;
            visit(key, rest.get(..size(12)?).ok_or(MALFORMED)?)?;
        }
        Ok(())
    }
}
