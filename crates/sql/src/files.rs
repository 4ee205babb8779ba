//! Shows DataFusion a snapshot's files as an object store, in which every byte that is read is checked.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    self, CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use foldhash::HashMap;
use futures::StreamExt;
use futures::stream::BoxStream;
use weirgate_manifest::StoredFile;
use weirgate_table::{FileHandle, Folder, Snapshot};

use crate::budget::fail;

/// Ranges that are no further apart than this are read together.
const MAX_GAP_BYTES: u64 = 64 << 10;

/// A read-only object store that has only the files of one snapshot.
#[derive(Debug)]
pub struct CheckedFiles {
    folder: Folder,
    files: HashMap<Path, SnapshotFile>,
}

#[derive(Debug)]
struct SnapshotFile {
    /// Keeps the local file from being deleted.
    held: Arc<FileHandle>,
    stored: StoredFile,
}

/// Describes a file to DataFusion. No other file ever has the same name, so the file's footer can be cached by that
/// name.
pub fn describe(file: &StoredFile) -> PartitionedFile {
    PartitionedFile::new(file.name.clone(), file.bytes)
}

fn store_error(source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> object_store::Error {
    object_store::Error::Generic { store: "table", source: source.into() }
}

/// Returns the error for any call but a read of one of the snapshot's files.
fn refuse<T>() -> Result<T> {
    Err(store_error("a query only reads the files of its snapshot"))
}

impl CheckedFiles {
    pub fn of(snapshot: &Snapshot) -> Self {
        let by_path = |(held, file, _): &(Arc<FileHandle>, StoredFile, u64)| {
            (describe(file).object_meta.location, SnapshotFile { held: held.clone(), stored: file.clone() })
        };
        Self { folder: snapshot.folder.clone(), files: snapshot.files.iter().map(by_path).collect() }
    }

    async fn read(&self, path: &Path, range: Range<u64>) -> Result<Bytes> {
        let Some(file) = self.files.get(path) else { return refuse() };
        self.folder.read_range(&file.held, &file.stored, range).await.map_err(|error| store_error(fail(error)))
    }
}

impl fmt::Display for CheckedFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.folder, f)
    }
}

#[async_trait]
impl ObjectStore for CheckedFiles {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let Some(SnapshotFile { stored: file, .. }) = self.files.get(path) else { return refuse() };
        let range = options.range.map_or(Ok(0..file.bytes), |range| range.as_range(file.bytes)).map_err(store_error)?;
        let bytes = self.read(path, range.clone()).await?;
        Ok(GetResult {
            payload: GetResultPayload::Stream(futures::stream::iter([Ok(bytes)]).boxed()),
            meta: describe(file).object_meta,
            range,
            attributes: Default::default(),
            extensions: Default::default(),
        })
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        object_store::coalesce_ranges(ranges, |range| self.read(path, range), MAX_GAP_BYTES).await
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> Result<PutResult> {
        refuse()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        refuse()
    }

    fn delete_stream(&self, _: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        futures::stream::iter([refuse()]).boxed()
    }

    fn list(&self, _: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        futures::stream::iter([refuse()]).boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        refuse()
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        refuse()
    }
}
