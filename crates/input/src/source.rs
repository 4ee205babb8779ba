//! Decodes an input into UTF-8, and buffers it so that its format can be detected before it is consumed.
//!
//! A byte-order mark decides the encoding. Without one, the input is in the encoding that the user names, or in UTF-8.

use std::io::{self, BufRead, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::{Error, Options};

/// How much is asked of the input in one read.
const READ_BYTES: usize = 64 << 10;
/// The first bytes of a zip archive, and so of an Excel workbook.
const ZIP_SIGNATURE: &[u8] = b"PK\x03\x04";
/// One byte of input decodes to at most this many bytes of UTF-8.
const MAX_DECODED_BYTES_PER_BYTE: usize = 3;
/// Extra room for a character whose first bytes the decoder has kept from the previous read.
const DECODER_SLACK_BYTES: usize = 16;

/// A buffered reader of decoded text, which can look ahead without consuming anything.
pub struct Source<'a> {
    input: Box<dyn Read + 'a>,
    /// This is `None` under `--encoding binary`, which leaves the bytes as they are.
    decoder: Option<Decoder>,
    /// Whether the input's lines end in `\r` alone, as Excel for the Mac writes them. Each `\r` then becomes `\n`.
    has_cr_line_ends: bool,
    /// The decoded text. Its first `consumed_bytes` have been read by the caller already.
    buffer: Vec<u8>,
    consumed_bytes: usize,
    input_state: InputState,
}

/// Whether the input has more to give than what is buffered.
enum InputState {
    Open,
    Ended,
    /// Reading or decoding failed, for this cause. The text that was buffered before the failure can still be read.
    Failed(String),
}

/// The text that a [`Source`] has buffered and that has not been consumed.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub bytes: &'a [u8],
    /// Whether nothing follows `bytes`, because the input has ended or failed.
    pub is_whole: bool,
}

fn encoding_named(label: &str) -> Result<&'static Encoding, Error> {
    // Python spells this encoding `latin-1`, which `encoding_rs` does not know.
    let known_label = label.replace("latin-1", "latin1");
    Encoding::for_label_no_replacement(known_label.as_bytes()).ok_or_else(|| {
        Error::without_line(format!("{label:?} is not an encoding; try utf-8, utf-16le, windows-1252 or binary"))
    })
}

/// Returns a line without its `\n` or `\r\n`.
pub fn without_line_end(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Returns bytes from a [`Source`] as a string. This can fail only under `--encoding binary`, which skips decoding.
pub fn as_text(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|_| "it is not UTF-8, and --encoding binary is only for plain lines".into())
}

impl<'a> Source<'a> {
    /// Opens an input. Unless the encoding is `binary`, this reads the first bytes, and fails if they are not text.
    pub fn open(input: impl Read + 'a, options: &Options) -> Result<Self, Error> {
        let decoder = match options.encoding.as_deref() {
            _ if options.is_binary() => None,
            Some(label) => Some(encoding_named(label)?.new_decoder()),
            None => Some(UTF_8.new_decoder()),
        };
        let mut source = Self {
            input: Box::new(input),
            decoder,
            has_cr_line_ends: false,
            buffer: Vec::new(),
            consumed_bytes: 0,
            input_state: InputState::Open,
        };
        if !options.is_binary() {
            source.inspect_first_bytes(options)?;
        }
        Ok(source)
    }

    /// Refuses an input that is plainly not text, and detects lines that end in `\r` alone.
    fn inspect_first_bytes(&mut self, options: &Options) -> Result<(), Error> {
        // A short first line is enough, so that a line which is typed or piped slowly does not wait for the next.
        let head = self.peek(|head| head.len() >= ZIP_SIGNATURE.len() || head.ends_with(b"\n")).bytes;
        if head.starts_with(ZIP_SIGNATURE) {
            return Err(Error::without_line("it is a workbook or an archive; save or unpack it as CSV first"));
        }
        let allows_zero_bytes = options.encoding.is_some() || options.delimiter == Some(0);
        if !allows_zero_bytes && head.contains(&0) {
            let cause = "it has zero bytes, so it is not text in UTF-8; name its encoding, as in --encoding utf-16le, \
                         or keep the bytes of plain lines with --encoding binary";
            return Err(Error::without_line(cause));
        }
        // The last byte is left out, because a `\r` there may be the first half of `\r\n`.
        let before_last_byte = &head[..head.len().saturating_sub(1)];
        if !head.contains(&b'\n') && before_last_byte.contains(&b'\r') {
            self.has_cr_line_ends = true;
            self.convert_cr_line_ends(0);
        }
        Ok(())
    }

    /// Reads until `is_enough` accepts the unconsumed text or the input ends, and returns that text.
    pub fn peek(&mut self, is_enough: impl Fn(&[u8]) -> bool) -> Sample<'_> {
        while self.is_open() && !is_enough(self.unconsumed()) {
            self.read_more();
        }
        Sample { bytes: self.unconsumed(), is_whole: !self.is_open() }
    }

    /// Fails if looking ahead has met bytes that cannot be read or decoded. The sample then stops short, so whatever
    /// was detected from it is in doubt.
    pub fn check_no_failure(&self) -> Result<(), Error> {
        let InputState::Failed(cause) = &self.input_state else { return Ok(()) };
        let line = 1 + memchr::memchr_iter(b'\n', &self.buffer).count() as u64;
        Err(Error::at_line(line, cause))
    }

    fn is_open(&self) -> bool {
        matches!(self.input_state, InputState::Open)
    }

    fn unconsumed(&self) -> &[u8] {
        &self.buffer[self.consumed_bytes..]
    }

    /// Reads from the input once, and adds the decoded text to the buffer.
    fn read_more(&mut self) {
        let mut raw = vec![0; READ_BYTES];
        match self.input.read(&mut raw) {
            Ok(len) => {
                self.buffer.drain(..self.consumed_bytes);
                self.consumed_bytes = 0;
                if len == 0 {
                    self.input_state = InputState::Ended;
                }
                let new_text_start = self.buffer.len();
                self.decode(&raw[..len]);
                if self.has_cr_line_ends {
                    self.convert_cr_line_ends(new_text_start);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => self.input_state = InputState::Failed(error.to_string()),
        }
    }

    /// Decodes `raw` onto the end of the buffer. An empty `raw` tells the decoder that the input has ended.
    fn decode(&mut self, raw: &[u8]) {
        let Some(decoder) = &mut self.decoder else {
            self.buffer.extend_from_slice(raw);
            return;
        };
        let start = self.buffer.len();
        self.buffer.resize(start + MAX_DECODED_BYTES_PER_BYTE * raw.len() + DECODER_SLACK_BYTES, 0);
        let is_last = raw.is_empty();
        let (result, _, written) = decoder.decode_to_utf8_without_replacement(raw, &mut self.buffer[start..], is_last);
        self.buffer.truncate(start + written);
        if result != DecoderResult::InputEmpty {
            let name = decoder.encoding().name();
            let advice = "name its encoding, as in --encoding windows-1252 (or binary, for plain lines), \
                          or unpack it if it is compressed";
            self.input_state = InputState::Failed(format!("it is not {name}; {advice}"));
        }
    }

    /// Replaces each `\r` with `\n`, from index `start` of the buffer on.
    fn convert_cr_line_ends(&mut self, start: usize) {
        for byte in &mut self.buffer[start..] {
            if *byte == b'\r' {
                *byte = b'\n';
            }
        }
    }
}

impl BufRead for Source<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.peek(|buffered| !buffered.is_empty());
        // A failure is reported only once the text before it has been consumed.
        match (self.unconsumed(), &self.input_state) {
            ([], InputState::Failed(cause)) => Err(io::Error::other(cause.clone())),
            (buffered, _) => Ok(buffered),
        }
    }

    fn consume(&mut self, amount: usize) {
        self.consumed_bytes += amount;
    }
}

impl Read for Source<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(out)?;
        self.consume(len);
        Ok(len)
    }
}
