//! Appends. A thread runs, and a file is open, only while appends wait.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use weirgate_log::{Error, Result};
use weirgate_record::{Chunk, MAX_CHUNK_BYTES};

use super::usage::{self, Stored};
use super::{Files, Partition};
use crate::segment::{Hole, Segment};
use crate::small_file;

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
    pub stopped: Option<Error>,
    has_written: bool,
    /// A file, and the length beyond which it may hold part of a write that failed.
    leftover: Option<(PathBuf, u64)>,
    /// A new file may be there, though making it failed. The next start would take it for the last, so the old must not grow.
    owes_file: bool,
    /// The last that this process made.
    pub punched: Option<Hole>,
}

impl Partition {
    pub fn append(self: Arc<Self>, chunks: Vec<Chunk>) -> oneshot::Receiver<Result<u64>> {
        assert!(chunks.iter().all(|chunk| chunk.size() <= MAX_CHUNK_BYTES), "callers limit the size of records");
        let (reply, landed) = oneshot::channel();
        let mut queue = self.queue.lock();
        queue.waiting.push((chunks, reply));
        if !std::mem::replace(&mut queue.flushing, true) {
            drop(queue);
            weirgate_tasks::spawn_blocking("write a partition", move || self.flush());
        }
        landed
    }

    fn flush(&self) {
        while let Some(appends) = self.next_write() {
            let chunks: Vec<_> = appends.iter().flat_map(|(chunks, _)| chunks).collect();
            let (mut next, mut landed, failure) = self.write_all(&chunks);
            if landed > 0 {
                self.tell_watchers();
            }
            for (chunks, reply) in appends {
                next += chunks.iter().map(Chunk::span).sum::<u64>();
                let _ = reply.send(match failure.clone() {
                    Some(error) if landed == 0 => Err(error),
                    Some(error) if landed < chunks.len() => {
                        let records = chunks[..landed].iter().map(Chunk::span).sum();
                        Err(Error::PartWay { landed: records, cause: error.into() })
                    }
                    _ => Ok(next.saturating_sub(1)),
                });
                landed = landed.saturating_sub(chunks.len());
            }
        }
    }

    /// Gives the offset of the first chunk, how many landed, and why the rest did not.
    fn write_all(&self, chunks: &[&Chunk]) -> (u64, usize, Option<Error>) {
        let (mut first, mut landed) = (None, 0);
        let failure = loop {
            match self.files().and_then(|files| self.write(files, &chunks[landed..])) {
                Ok((offset, count)) => (first, landed) = (first.or(Some(offset)), landed + count),
                Err(error) => break Some(error),
            }
            if landed == chunks.len() {
                break None;
            }
        };
        (first.unwrap_or(0), landed, failure)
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

    /// Writes and syncs as many chunks as go in one file. Gives the offset of the first, and their number.
    fn write(&self, files: &Mutex<Files>, chunks: &[&Chunk]) -> Result<(u64, usize)> {
        let mut writer = self.writer.lock();
        writer.stopped.clone().map_or(Ok(()), Err)?;
        self.cut_leftover(&mut writer)?;
        let layout = self.stream.read().layout;
        if writer.owes_file || files.lock().all.last().is_none_or(|last| last.is_closed(&layout)) {
            self.folder.reserve.around(layout.uses_reserve, || self.start_file(&mut writer, files))?;
        }
        let (segment, first, position) = {
            let last = &files.lock().last;
            (Segment::at(&self.path, last.base()), last.end.offset, last.end.position)
        };

        let mut bytes = Vec::with_capacity(chunks.iter().map(|chunk| chunk.size()).sum());
        let (mut offset, mut count) = (first, 0);
        while let Some(chunk) = chunks.get(count)
            && (count == 0 || position + (bytes.len() as u64) < usage::file_size(&layout))
        {
            chunk.write_at(offset, count == 0, &mut bytes);
            (offset, count) = (offset + chunk.span(), count + 1);
        }
        let write = || self.write_durably(&mut writer, &segment, position, &bytes);
        self.folder.reserve.around(layout.uses_reserve, write)?;

        writer.has_written = true;
        let mut files = files.lock();
        for chunk in &chunks[..count] {
            files.last.push(chunk.span(), chunk.size(), chunk.max_timestamp());
        }
        files.all.last_mut().into_iter().for_each(|last| last.grew_to(position + bytes.len() as u64));
        let due = (position / INDEX_EVERY < files.last.end.position / INDEX_EVERY).then(|| files.last.clone());
        drop(files);
        due.inspect(|index| index.save(&segment.index_path()));
        Ok((first, count))
    }

    fn write_durably(&self, writer: &mut Writer, segment: &Segment, position: u64, bytes: &[u8]) -> Result<()> {
        let path = &segment.path;
        let file = File::options().write(true).open(path).map_err(Error::io("open", path))?;
        let Err(error) = file.write_all_at(bytes, position).map_err(Error::io("write", path)) else {
            return self.sync(writer, &file, path);
        };
        writer.leftover = Some((path.clone(), position));
        match self.cut_leftover(writer) {
            Ok(()) => Err(error),
            // After a crash, its whole chunks would count.
            Err(_) => Err(writer.stopped.clone().unwrap_or(Error::PartWay { landed: 0, cause: error.into() })),
        }
    }

    fn cut_leftover(&self, writer: &mut Writer) -> Result<()> {
        let Some((path, len)) = writer.leftover.clone() else { return Ok(()) };
        let file = File::options().write(true).open(&path).map_err(Error::io("open", &path))?;
        file.set_len(len).map_err(Error::io("shorten", &path))?;
        self.sync(writer, &file, &path).map(|()| writer.leftover = None)
    }

    fn sync(&self, writer: &mut Writer, file: &File, path: &Path) -> Result<()> {
        let Err(error) = file.sync_data() else { return Ok(()) };
        let cause = format!("a sync of {} failed ({error})", path.display());
        let error = Error::WritesStopped { partition: self.id.clone(), cause };
        tracing::error!("{error}");
        Err(writer.stopped.insert(error).clone())
    }

    pub fn start_file(&self, writer: &mut Writer, files: &Mutex<Files>) -> Result<()> {
        self.cut_leftover(writer)?;
        let (is_first, old) = {
            let files = files.lock();
            (files.all.is_empty(), files.last.clone())
        };
        if is_first {
            small_file::create_dir(&self.path)?;
        } else {
            old.save(&Segment::at(&self.path, old.base()).index_path());
        }
        let segment = Segment::at(&self.path, old.end.offset);
        writer.owes_file = true;
        segment.create()?;
        writer.owes_file = false;
        // If the file is ever lost, its index is what shows that it was there.
        segment.empty_index().save(&segment.index_path());
        let mut files = files.lock();
        files.all.push(Stored::empty(segment.base));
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
}
