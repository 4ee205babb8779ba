//! Decodes an input into UTF-8: by its byte-order mark, or else by the encoding that is named, or else as UTF-8.

use std::io::{self, BufRead, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::{Error, Options};

const READ_BYTES: usize = 64 << 10;

/// Text that can be looked ahead in.
pub struct Source<'a> {
    input: Box<dyn Read + 'a>,
    /// There is none under `--encoding binary`.
    decoder: Option<Decoder>,
    /// Whether its lines end in `\r` alone, as Excel for the Mac writes them. Each then becomes `\n`.
    has_only_returns: bool,
    buffer: Vec<u8>,
    consumed: usize,
    ending: Option<Result<(), String>>,
}

fn encoding_named(label: &str) -> Result<&'static Encoding, Error> {
    let unknown = || Error::whole(format!("{label:?} is not an encoding; try utf-8, utf-16le, windows-1252 or binary"));
    Encoding::for_label_no_replacement(label.replace("latin-1", "latin1").as_bytes()).ok_or_else(unknown)
}

/// Gives a line without its `\n` or `\r\n`.
pub fn without_line_end(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Gives the bytes as text. Only `--encoding binary` lets any through that are not.
pub fn as_text(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|_| "it is not UTF-8, and --encoding binary is only for plain lines".into())
}

impl<'a> Source<'a> {
    pub fn open(input: impl Read + 'a, options: &Options) -> Result<Self, Error> {
        let decoder = match options.encoding.as_deref() {
            _ if options.is_binary() => None,
            Some(label) => Some(encoding_named(label)?.new_decoder()),
            None => Some(UTF_8.new_decoder()),
        };
        let mut source = Self {
            input: Box::new(input),
            decoder,
            has_only_returns: false,
            buffer: Vec::new(),
            consumed: 0,
            ending: None,
        };
        if options.is_binary() {
            return Ok(source);
        }
        // A line that is typed or piped slowly must not wait for the next.
        let (head, _) = source.peek(|head| head.len() >= 4 || head.ends_with(b"\n"));
        if head.starts_with(b"PK\x03\x04") {
            return Err(Error::whole("it is a workbook or an archive; save or unpack it as CSV first"));
        }
        if options.encoding.is_none() && options.delimiter != Some(0) && head.contains(&0) {
            let cause = "it has zero bytes, so it is not text in UTF-8; name its encoding, as in --encoding utf-16le, or \
                         keep the bytes of plain lines with --encoding binary";
            return Err(Error::whole(cause));
        }
        if !head.contains(&b'\n') && head.iter().rev().skip(1).any(|byte| *byte == b'\r') {
            source.has_only_returns = true;
            source.replace_returns(0);
        }
        Ok(source)
    }

    /// Gives what is buffered, after reading on until `is_enough` or the end, and whether it is all there is.
    pub fn peek(&mut self, is_enough: impl Fn(&[u8]) -> bool) -> (&[u8], bool) {
        while self.ending.is_none() && !is_enough(&self.buffer[self.consumed..]) {
            self.read_more();
        }
        (&self.buffer[self.consumed..], self.ending.is_some())
    }

    /// Fails if reading ahead has met bytes that cannot be read. Whatever is judged from the rest would be in doubt.
    pub fn check(&self) -> Result<(), Error> {
        let line = || 1 + memchr::memchr_iter(b'\n', &self.buffer).count() as u64;
        self.ending.clone().unwrap_or(Ok(())).map_err(|cause| Error::at(line(), cause))
    }

    fn read_more(&mut self) {
        let mut raw = vec![0; READ_BYTES];
        match self.input.read(&mut raw) {
            Ok(len) => {
                self.buffer.drain(..std::mem::take(&mut self.consumed));
                let start = self.buffer.len();
                self.ending = (len == 0).then_some(Ok(()));
                self.decode(&raw[..len]);
                self.replace_returns(start);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => self.ending = Some(Err(error.to_string())),
        }
    }

    fn decode(&mut self, raw: &[u8]) {
        let Some(decoder) = &mut self.decoder else { return self.buffer.extend_from_slice(raw) };
        let start = self.buffer.len();
        self.buffer.resize(start + 3 * raw.len() + 16, 0);
        let (result, _, len) =
            decoder.decode_to_utf8_without_replacement(raw, &mut self.buffer[start..], raw.is_empty());
        self.buffer.truncate(start + len);
        if result != DecoderResult::InputEmpty {
            let name = decoder.encoding().name();
            let advice = "name its encoding, as in --encoding windows-1252 (or binary, for plain lines), or unpack it if it is compressed";
            self.ending = Some(Err(format!("it is not {name}; {advice}")));
        }
    }

    fn replace_returns(&mut self, start: usize) {
        if self.has_only_returns {
            self.buffer[start..].iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        }
    }
}

impl BufRead for Source<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.peek(|buffered| !buffered.is_empty());
        match (&self.buffer[self.consumed..], &self.ending) {
            ([], Some(Err(cause))) => Err(io::Error::other(cause.clone())),
            (buffered, _) => Ok(buffered),
        }
    }

    fn consume(&mut self, amount: usize) {
        self.consumed += amount;
    }
}

impl Read for Source<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(out)?;
        self.consume(len);
        Ok(len)
    }
}
