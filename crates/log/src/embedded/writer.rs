//! Appends and trims. A thread runs, and a file is open, only while appends wait.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::partition::{Files, Partition, START_FILE, Start};
use super::segment::Segment;
use super::small_file;
use crate::{Chunk, Error, MAX_CHUNK_BYTES, Result};

/// The most that shares one sync, beyond a first append.
const WRITE_BYTES: usize = 4 << 20;
/// The index is saved this often, which bounds what the next start must scan.
const INDEX_EVERY: u64 = 4 << 20;

type Reply = oneshot::Sender<Result<u64>>;

/// Appends that wait for their turn. Their callers wait too, and that bounds it.
#[derive(Default)]
pub struct Queue {
    waiting: Vec<(Vec<Chunk>, Reply)>,
    flushing: bool,
}

#[derive(Default)]
pub struct Writer {
    /// Set by a failed sync: what the file holds is then unknown, and a later sync would not say.
    stopped: Option<Error>,
    has_written: bool,
}

impl Partition {
    pub fn append(self: Arc<Self>, chunks: Vec<Chunk>) -> oneshot::Receiver<Result<u64>> {
        assert!(chunks.iter().all(|chunk| chunk.size() <= MAX_CHUNK_BYTES), "callers limit the size of records");
        let (reply, landed) = oneshot::channel();
        let mut queue = self.queue.lock();
        queue.waiting.push((chunks, reply));
        if !std::mem::replace(&mut queue.flushing, true) {
            drop(queue);
            tokio::task::spawn_blocking(move || self.flush());
        }
        landed
    }

    fn flush(&self) {
        while let Some(appends) = self.next_write() {
            let chunks: Vec<_> = appends.iter().flat_map(|(chunks, _)| chunks).collect();
            let mut landed = self.files().and_then(|files| self.write(files, &chunks));
            if landed.is_ok() {
                self.tell_watchers();
            }
            for (chunks, reply) in appends {
                let _ = reply.send(landed.clone());
                landed = landed.map(|base| base + chunks.iter().map(Chunk::span).sum::<u64>());
            }
        }
    }

    fn next_write(&self) -> Option<Vec<(Vec<Chunk>, Reply)>> {
        let mut queue = self.queue.lock();
        let mut bytes = 0;
        let fits = |(chunks, _): &&(Vec<Chunk>, _)| {
            let before = bytes;
            bytes += chunks.iter().map(Chunk::size).sum::<usize>();
            before < WRITE_BYTES
        };
        let count = queue.waiting.iter().take_while(fits).count();
        queue.flushing = count > 0;
        queue.flushing.then(|| queue.waiting.drain(..count).collect())
    }

    /// Writes and syncs `chunks`, and gives the offset of the first.
    fn write(&self, files: &Mutex<Files>, chunks: &[&Chunk]) -> Result<u64> {
        let mut writer = self.writer.lock();
        writer.stopped.clone().map_or(Ok(()), Err)?;
        let layout = self.stream.read().layout;
        let (needs_file, first) = {
            let files = files.lock();
            let is_full = files.last.end.position >= layout.file_size && files.bounds().end > files.last.base();
            (files.bases.is_empty() || is_full, files.bounds().end)
        };
        if needs_file {
            self.folder.reserve.around(layout.uses_reserve, || self.start_file(&mut writer, files))?;
        }

        let mut bytes = Vec::with_capacity(chunks.iter().map(|chunk| chunk.size()).sum());
        let mut offset = first;
        for chunk in chunks {
            chunk.write_at(offset, offset == first, &mut bytes);
            offset += chunk.span();
        }
        let (segment, position) = {
            let files = files.lock();
            (Segment::at(&self.path, files.last.base()), files.last.end.position)
        };
        let write = || self.write_durably(&mut writer, &segment, position, &bytes);
        self.folder.reserve.around(layout.uses_reserve, write)?;

        writer.has_written = true;
        let mut files = files.lock();
        for chunk in chunks {
            files.last.push(chunk.span(), chunk.size(), chunk.max_timestamp());
        }
        let due = (position / INDEX_EVERY < files.last.end.position / INDEX_EVERY).then(|| files.last.clone());
        drop(files);
        due.inspect(|index| index.save(&segment.index_path()));
        Ok(first)
    }

    fn write_durably(&self, writer: &mut Writer, segment: &Segment, position: u64, bytes: &[u8]) -> Result<()> {
        let path = &segment.path;
        let file = File::options().write(true).open(path).map_err(Error::io("open", path))?;
        let written = file.write_all_at(bytes, position);
        let undone = if written.is_err() { file.set_len(position) } else { Ok(()) };
        match undone.and_then(|()| file.sync_data()) {
            Ok(()) => written.map_err(Error::io("write", path)),
            Err(error) => Err(self.stop(writer, format!("a sync of {} failed ({error})", path.display()))),
        }
    }

    fn stop(&self, writer: &mut Writer, cause: String) -> Error {
        let error = Error::WritesStopped { partition: self.id.clone(), cause };
        tracing::error!("{error}");
        writer.stopped.insert(error).clone()
    }

    fn start_file(&self, writer: &mut Writer, files: &Mutex<Files>) -> Result<()> {
        let (is_first, old) = {
            let files = files.lock();
            (files.bases.is_empty(), files.last.clone())
        };
        if is_first {
            small_file::create_dir(&self.path)?;
        } else {
            old.save(&Segment::at(&self.path, old.base()).index_path());
        }
        let segment = Segment::at(&self.path, old.end.offset);
        match segment.create() {
            // The next start would take this file for the last, so the old one must not grow.
            Err(error) if segment.path.exists() => return Err(self.stop(writer, error.to_string())),
            other => other?,
        }
        let mut files = files.lock();
        files.bases.push(segment.base);
        files.last = segment.empty_index();
        Ok(())
    }

    /// Saves the index, which tells the next start that no write was torn.
    pub fn close(&self) {
        let mut writer = self.writer.lock();
        if std::mem::take(&mut writer.has_written)
            && let Ok(files) = self.files()
        {
            let index = files.lock().last.clone();
            index.save(&Segment::at(&self.path, index.base()).index_path());
        }
    }

    pub fn trim(&self, start: u64) -> Result<()> {
        let files = self.files()?;
        let mut writer = self.writer.lock();
        let (bounds, last_base) = {
            let files = files.lock();
            (files.bounds(), files.last.base())
        };
        if start > bounds.end {
            return Err(Error::PastEnd { partition: self.id.clone(), end: bounds.end });
        }
        if start > bounds.start {
            let save = || small_file::write_json(&self.path.join(START_FILE), &Start { start });
            self.folder.reserve.around(true, save)?;
            files.lock().start = start;
        }
        if start == bounds.end && start > last_base && writer.stopped.is_none() {
            self.folder.reserve.around(true, || self.start_file(&mut writer, files))?;
        }
        let spent: Vec<u64> = {
            let mut files = files.lock();
            let count = files.bases.partition_point(|base| *base <= start).saturating_sub(1);
            files.bases.drain(..count).collect()
        };
        spent.into_iter().try_for_each(|base| Segment::at(&self.path, base).delete())
    }
}
