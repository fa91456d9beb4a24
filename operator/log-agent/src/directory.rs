//! An open directory. Each method takes the name of one entry, and none follows a symbolic link.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{self, UnmountFlags};

const FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub struct Directory(OwnedFd);

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, FLAGS, Mode::empty())?))
    }

    /// For the calls that take no file descriptor.
    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    pub fn is_read_only(&self) -> io::Result<bool> {
        Ok(fs::fstatvfs(&self.0)?.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    pub fn is_same(&self, other: &Self) -> io::Result<bool> {
        let (one, other) = (fs::fstat(&self.0)?, fs::fstat(&other.0)?);
        Ok((one.st_dev, one.st_ino) == (other.st_dev, other.st_ino))
    }

    /// A mount of a deleted directory has none.
    pub fn names(&self) -> io::Result<Vec<String>> {
        let entries = std::fs::read_dir(self.path())?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    pub fn child(&self, name: &str) -> io::Result<Option<Self>> {
        match fs::openat(&self.0, name, FLAGS, Mode::empty()) {
            Err(Errno::NOENT) => Ok(None),
            opened => Ok(Some(Self(opened?))),
        }
    }

    /// Whether there is a log at this relative path. While the kubelet rotates one, it has only a longer name.
    pub fn has_log(&self, path: &str) -> io::Result<bool> {
        match path.split_once('/') {
            Some((first, rest)) => self.child(first)?.map_or(Ok(false), |child| child.has_log(rest)),
            None => Ok(self.names()?.iter().any(|name| name.starts_with(path))),
        }
    }

    pub fn child_or_create(&self, name: &str, mode: u32) -> io::Result<Self> {
        match fs::mkdirat(&self.0, name, Mode::from_raw_mode(mode)) {
            Ok(()) | Err(Errno::EXIST) => self.child(name)?.ok_or_else(|| ErrorKind::NotFound.into()),
            Err(error) => Err(error.into()),
        }
    }

    /// Without the mounts below `source`.
    pub fn mount(&self, source: &Self) -> io::Result<()> {
        Ok(mount::mount_bind(source.path(), self.path())?)
    }

    /// Removes an empty directory, or a mount with its mount point. A reader keeps the files that it has open.
    pub fn remove_directory(&self, name: &str) -> io::Result<()> {
        let remove = || fs::unlinkat(&self.0, name, AtFlags::REMOVEDIR);
        match remove() {
            Err(Errno::BUSY) => mount::unmount(self.path().join(name), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?,
            removed => return Ok(removed?),
        }
        Ok(remove()?)
    }

    pub fn link_target(&self, name: &str) -> Option<String> {
        fs::readlinkat(&self.0, name, Vec::new()).ok()?.into_string().ok()
    }

    pub fn link(&self, name: &str, target: &str) -> io::Result<()> {
        Ok(fs::symlinkat(target, &self.0, name)?)
    }

    pub fn unlink(&self, name: &str) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }
}
