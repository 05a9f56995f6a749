//! Computes the checksums of files from their bytes on the way to the store.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use lance_io::object_store::ObjectStore;
use lance_io::object_writer::WriteResult;
use lance_io::traits::Writer;
use lance_object_store::path::Path;
use parking_lot::Mutex;
use tokio::io::AsyncWrite;

use super::store::{Mode, wrap};
use super::{BLOCK_BYTES, BlockChecksums, BlockHasher};

/// The checksums of one data file and its blob files, while they are written. Clones share them.
#[derive(Debug, Clone, Default)]
pub(crate) struct WrittenChecksums(Arc<Mutex<BTreeMap<Path, BlockHasher>>>);

impl WrittenChecksums {
    /// Wraps the writer of the file at `path`.
    pub(crate) fn writer(&self, path: &Path, inner: Box<dyn Writer>) -> Box<dyn Writer> {
        let file = self.start(path);
        Box::new(HashingWriter { inner, file })
    }

    /// Wraps a store, for Lance's writer, which creates its files itself.
    pub(crate) fn store(&self, store: &ObjectStore) -> lance::Result<Arc<ObjectStore>> {
        wrap(store, Mode::Record(self.clone())).map(Arc::new)
    }

    /// The checksums of all files, which must be complete.
    pub(crate) fn finish(&self) -> BTreeMap<Path, BlockChecksums> {
        let files = std::mem::take(&mut *self.0.lock()).into_iter();
        files.map(|(path, file)| (path, file.finish())).collect()
    }

    /// Forgets any earlier attempt to write the file.
    pub(super) fn start(&self, path: &Path) -> WrittenFile {
        (self.0.lock()).insert(path.clone(), BlockHasher::new(BLOCK_BYTES));
        WrittenFile {
            all: self.clone(),
            path: path.clone(),
        }
    }
}

#[derive(Debug)]
pub(super) struct WrittenFile {
    all: WrittenChecksums,
    path: Path,
}

impl WrittenFile {
    pub(super) fn append(&self, bytes: &[u8]) {
        if let Some(hasher) = self.all.0.lock().get_mut(&self.path) {
            hasher.update(bytes);
        }
    }
}

struct HashingWriter {
    inner: Box<dyn Writer>,
    file: WrittenFile,
}

impl AsyncWrite for HashingWriter {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.inner).poll_write(context, bytes))?;
        self.file.append(&bytes[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}

#[async_trait]
impl Writer for HashingWriter {
    async fn tell(&mut self) -> lance::Result<usize> {
        Writer::tell(self.inner.as_mut()).await
    }

    async fn shutdown(&mut self) -> lance::Result<WriteResult> {
        Writer::shutdown(self.inner.as_mut()).await
    }
}
