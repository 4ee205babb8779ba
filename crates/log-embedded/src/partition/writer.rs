//! Appends chunks to a partition. Appends that are waiting at the same time share one write and one sync.
//!
//! A thread runs, and a file is open, only while there are appends to write.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use weirgate_ids::Offset;
use weirgate_log::{Error, Result};
use weirgate_record::{Chunk, MAX_CHUNK_BYTES};

use super::usage::{self, FileInfo};
use super::{Files, Partition};
use crate::segment::{Hole, Segment};
use crate::small_file;

/// No more appends are added to a batch once it has this many bytes. One append is never split between batches.
const BATCH_BYTES: usize = 4 << 20;
/// The index is saved each time that the file has grown by this much, which bounds what the next start must scan.
const SAVE_INDEX_EVERY_BYTES: u64 = 4 << 20;

/// Holds the appends that wait to be written. It needs no limit, because each append's caller waits for it.
#[derive(Default)]
pub struct AppendQueue {
    waiting: Vec<Append>,
    /// This is true while a thread is running [`Partition::flush`].
    is_flushing: bool,
}

struct Append {
    chunks: Vec<Chunk>,
    /// The caller is sent the offset of the append's last record, once that is durable.
    reply: oneshot::Sender<Result<Offset>>,
}

/// Holds what must be remembered from one change of the partition's files to the next.
#[derive(Default)]
pub struct Writer {
    /// A failed sync sets this, and every later write fails with it. What the file holds is then unknown, and a later
    /// sync that succeeded would not prove that the earlier bytes were on the disk.
    pub stopped_by: Option<Error>,
    /// This is true if chunks have been written since the partition was opened or last closed.
    has_written: bool,
    leftover: Option<Leftover>,
    /// This is true if creating a new log file failed. That file may exist even so, and the next start would take it
    /// for the last one. So the old file must not grow, and the next write must create the new one.
    must_start_file: bool,
    /// This process has already punched this hole, or tried to.
    pub last_punched: Option<Hole>,
}

/// A leftover is what a failed write may have left at the end of a file. It must be cut off before the next write.
#[derive(Clone)]
struct Leftover {
    path: PathBuf,
    /// The file had this many bytes before the write.
    valid_len: u64,
}

/// Says which chunks one write has made durable.
struct Written {
    first_offset: Offset,
    chunk_count: usize,
}

/// Says what became of the chunks of a batch of appends.
struct BatchResult {
    /// The batch's first chunk got this offset. It is 0 if no chunk was written.
    first_offset: Offset,
    /// This many of the batch's first chunks are durable.
    written_chunks: usize,
    /// This error kept the other chunks from being written.
    failure: Option<Error>,
}

impl Partition {
    /// Queues an append, and starts a thread to write it unless one is running.
    ///
    /// The receiver gets the offset of the last record, once all the chunks are durable.
    pub fn append(self: Arc<Self>, chunks: Vec<Chunk>) -> oneshot::Receiver<Result<Offset>> {
        assert!(chunks.iter().all(|chunk| chunk.size() <= MAX_CHUNK_BYTES), "callers limit the size of records");
        let (reply, result) = oneshot::channel();
        let mut queue = self.queue.lock();
        queue.waiting.push(Append { chunks, reply });
        if !queue.is_flushing {
            queue.is_flushing = true;
            drop(queue);
            weirgate_tasks::spawn_blocking("write a partition", move || self.flush());
        }
        result
    }

    /// Writes and answers the waiting appends, a batch at a time, until none is left.
    fn flush(&self) {
        while let Some(appends) = self.take_batch() {
            let chunks: Vec<_> = appends.iter().flat_map(|append| &append.chunks).collect();
            let result = self.write_batch(&chunks);
            if result.written_chunks > 0 {
                self.tell_watchers();
            }
            reply_to_each(appends, result);
        }
    }

    /// Takes the next batch from the queue. If the queue is empty, notes that flushing has ended and returns `None`.
    fn take_batch(&self) -> Option<Vec<Append>> {
        let mut queue = self.queue.lock();
        if queue.waiting.is_empty() {
            queue.is_flushing = false;
            return None;
        }
        let mut count = 0;
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && let Some(append) = queue.waiting.get(count)
        {
            bytes += append.chunks.iter().map(Chunk::size).sum::<usize>();
            count += 1;
        }
        Some(queue.waiting.drain(..count).collect())
    }

    /// Writes a batch's chunks, with one write for each log file that they go in. It stops at the first error.
    fn write_batch(&self, chunks: &[&Chunk]) -> BatchResult {
        let mut first_offset = None;
        let mut written_chunks = 0;
        let failure = loop {
            let written = match self.files().and_then(|files| self.write(files, &chunks[written_chunks..])) {
                Ok(written) => written,
                Err(error) => break Some(error),
            };
            if first_offset.is_none() {
                first_offset = Some(written.first_offset);
            }
            written_chunks += written.chunk_count;
            if written_chunks == chunks.len() {
                break None;
            }
        };
        BatchResult { first_offset: first_offset.unwrap_or(0), written_chunks, failure }
    }

    /// Writes and syncs as many of `chunks` as go in one log file, and then lets readers see them.
    fn write(&self, files: &Mutex<Files>, chunks: &[&Chunk]) -> Result<Written> {
        let mut writer = self.writer.lock();
        if let Some(error) = &writer.stopped_by {
            return Err(error.clone());
        }
        self.cut_leftover(&mut writer)?;
        let layout = self.stream.read().layout;
        let needs_new_file =
            writer.must_start_file || files.lock().all.last().is_none_or(|last| last.is_closed(&layout));
        if needs_new_file {
            self.folder.reserve.write_for_stream(&layout, || self.start_file(&mut writer, files))?;
        }
        let (segment, end) = {
            let files = files.lock();
            (Segment::at(&self.path, files.last_index.base()), files.last_index.end)
        };

        let room_bytes = usage::full_file_bytes(&layout).saturating_sub(end.position);
        let (bytes, chunk_count) = encode_write(chunks, end.offset, room_bytes);
        let write = || self.write_durably(&mut writer, &segment, end.position, &bytes);
        self.folder.reserve.write_for_stream(&layout, write)?;

        writer.has_written = true;
        publish(files, &segment, &chunks[..chunk_count]);
        Ok(Written { first_offset: end.offset, chunk_count })
    }

    /// Writes `bytes` at the byte `position` and syncs them. If the write fails, cuts off whatever part of it was made.
    fn write_durably(&self, writer: &mut Writer, segment: &Segment, position: u64, bytes: &[u8]) -> Result<()> {
        let path = &segment.path;
        let file = File::options().write(true).open(path).map_err(Error::io("open", path))?;
        let Err(error) = file.write_all_at(bytes, position).map_err(Error::io("write", path)) else {
            return self.sync(writer, &file, path);
        };
        writer.leftover = Some(Leftover { path: path.clone(), valid_len: position });
        match self.cut_leftover(writer) {
            Ok(()) => Err(error),
            // After a crash, recovery would keep any whole chunks in the leftover. So the error must not be one which
            // says that nothing was written.
            Err(_) => Err(writer.stopped_by.clone().unwrap_or(Error::PartWay { landed: 0, cause: error.into() })),
        }
    }

    /// Durably removes what a failed write left at the end of a file, if there is any such leftover.
    fn cut_leftover(&self, writer: &mut Writer) -> Result<()> {
        let Some(Leftover { path, valid_len }) = writer.leftover.clone() else { return Ok(()) };
        let file = File::options().write(true).open(&path).map_err(Error::io("open", &path))?;
        file.set_len(valid_len).map_err(Error::io("shorten", &path))?;
        self.sync(writer, &file, &path)?;
        writer.leftover = None;
        Ok(())
    }

    /// Syncs `file`. If that fails, the partition takes no more writes until the process is restarted.
    fn sync(&self, writer: &mut Writer, file: &File, path: &Path) -> Result<()> {
        let Err(error) = file.sync_data() else { return Ok(()) };
        let cause = format!("a sync of {} failed ({error})", path.display());
        let error = Error::WritesStopped { partition: self.id.clone(), cause };
        tracing::error!("{error}");
        writer.stopped_by = Some(error.clone());
        Err(error)
    }

    /// Creates a new log file at the partition's end, to which later appends go.
    pub fn start_file(&self, writer: &mut Writer, files: &Mutex<Files>) -> Result<()> {
        self.cut_leftover(writer)?;
        let (is_first, old_index) = {
            let files = files.lock();
            (files.all.is_empty(), files.last_index.clone())
        };
        if is_first {
            small_file::create_dir(&self.path)?;
        } else {
            old_index.save(&Segment::at(&self.path, old_index.base()).index_path());
        }
        let segment = Segment::at(&self.path, old_index.end.offset);
        writer.must_start_file = true;
        segment.create()?;
        writer.must_start_file = false;
        // If the log file is ever lost, its index file is what shows that it was there.
        segment.empty_index().save(&segment.index_path());
        let mut files = files.lock();
        files.all.push(FileInfo::empty(segment.base));
        files.last_index = segment.empty_index();
        Ok(())
    }

    /// Saves the last file's index if anything has been written. That tells the next start that no write was torn.
    pub fn close(&self) {
        let mut writer = self.writer.lock();
        if !writer.has_written {
            return;
        }
        writer.has_written = false;
        // The partition was recovered before it was written to, so `files` will not try to lock `writer`.
        if let Ok(files) = self.files() {
            let index = files.lock().last_index.clone();
            index.save(&Segment::at(&self.path, index.base()).index_path());
        }
    }
}

/// Encodes the first of `chunks` as one write that starts at `first_offset`, and adds more of them until the write has
/// `room_bytes` or more. Returns the write's bytes, and how many chunks are in it.
fn encode_write(chunks: &[&Chunk], first_offset: Offset, room_bytes: u64) -> (Vec<u8>, usize) {
    let mut bytes = Vec::with_capacity(chunks.iter().map(|chunk| chunk.size()).sum());
    let mut offset = first_offset;
    let mut count = 0;
    while let Some(chunk) = chunks.get(count) {
        let starts_write = count == 0;
        let is_file_full = bytes.len() as u64 >= room_bytes;
        if is_file_full && !starts_write {
            break;
        }
        chunk.write_at(offset, starts_write, &mut bytes);
        offset += chunk.span();
        count += 1;
    }
    (bytes, count)
}

/// Lets readers see `chunks`, which have just been synced at the end of `segment`. Saves the index if that is due.
fn publish(files: &Mutex<Files>, segment: &Segment, chunks: &[&Chunk]) {
    let mut files = files.lock();
    let old_len = files.last_index.end.position;
    for chunk in chunks {
        files.last_index.push(chunk.span(), chunk.size(), chunk.max_timestamp());
    }
    let new_len = files.last_index.end.position;
    if let Some(last_file) = files.all.last_mut() {
        last_file.grew_to(new_len);
    }
    let is_save_due = old_len / SAVE_INDEX_EVERY_BYTES < new_len / SAVE_INDEX_EVERY_BYTES;
    if is_save_due {
        // Save a copy, so that readers do not wait for the disk.
        let index = files.last_index.clone();
        drop(files);
        index.save(&segment.index_path());
    }
}

/// Tells each append of a batch the offset of its last record, or why it was not written whole.
fn reply_to_each(appends: Vec<Append>, result: BatchResult) {
    let mut end = result.first_offset;
    // This counts the written chunks that belong to the appends which have not been answered yet.
    let mut written_chunks = result.written_chunks;
    for Append { chunks, reply } in appends {
        end += chunks.iter().map(Chunk::span).sum::<u64>();
        let answer = match result.failure.clone() {
            Some(error) if written_chunks == 0 => Err(error),
            Some(error) if written_chunks < chunks.len() => {
                let landed = chunks[..written_chunks].iter().map(Chunk::span).sum();
                Err(Error::PartWay { landed, cause: error.into() })
            }
            _ => Ok(end.saturating_sub(1)),
        };
        let _ = reply.send(answer);
        written_chunks = written_chunks.saturating_sub(chunks.len());
    }
}
