//! Brings every encoding and line ending to UTF-8 and `\n`.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::Error;

const READ_BYTES: usize = 64 << 10;

/// Text with `\n` for line ends, which can be looked ahead in.
pub struct Source<'a> {
    input: Box<dyn Read + 'a>,
    /// For input whose encoding is known, and is not UTF-8.
    transcoder: Option<encoding_rs::Decoder>,
    line_ends: LineEnds,
    /// A `\r` that may be the first half of a line end.
    has_pending_return: bool,
    buffer: Vec<u8>,
    consumed: usize,
    ending: Option<Result<(), String>>,
}

#[derive(Clone, Copy, PartialEq)]
enum LineEnds {
    Untouched,
    /// `\r\n` becomes `\n`.
    Usual,
    /// So does a lone `\r`.
    Returns,
}

pub fn open<'a>(mut input: impl Read + 'a, label: Option<&str>) -> Result<(Source<'a>, Decoder), Error> {
    let mut head = vec![0; READ_BYTES];
    let mut len = 0;
    // A line that is typed or piped slowly must not wait for the next.
    while len < 4 && head[..len].last() != Some(&b'\n') {
        match read_some(&mut input, &mut head[len..]).map_err(Error::whole)? {
            0 => break,
            more => len += more,
        }
    }
    head.truncate(len);

    let is_binary = label == Some("binary");
    let (encoding, bom_len) = if is_binary { (None, 0) } else { find_encoding(&head, label)? };
    let has_only_returns = !head.contains(&b'\n') && head.iter().rev().skip(2).any(|byte| *byte == b'\r');
    let source = Source {
        input: Box::new(io::Cursor::new(head.split_off(bom_len)).chain(input)),
        transcoder: encoding.filter(|found| *found != UTF_8).map(Encoding::new_decoder_without_bom_handling),
        line_ends: match () {
            () if is_binary => LineEnds::Untouched,
            () if has_only_returns => LineEnds::Returns,
            () => LineEnds::Usual,
        },
        has_pending_return: false,
        buffer: Vec::new(),
        consumed: 0,
        ending: None,
    };
    Ok((source, Decoder { encoding: encoding.map(|_| UTF_8), is_binary, notes: Vec::new() }))
}

fn read_some(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match input.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// The encoding, if it is stated or plain to see, and the length of its byte-order mark.
fn find_encoding(head: &[u8], label: Option<&str>) -> Result<(Option<&'static Encoding>, usize), Error> {
    let zeros_at = |parity| head.iter().skip(parity).step_by(2).filter(|byte| **byte == 0).count();
    let not_text = match head {
        [0x1f, 0x8b, ..] => Some("it is compressed with gzip; pipe it through `gunzip -c` first"),
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            Some("it is a workbook or an archive; save or unpack it as CSV first")
        }
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Some("it is UTF-32; save it as UTF-8 first"),
        _ => None,
    };
    match (not_text, Encoding::for_bom(head), label) {
        (Some(cause), ..) => Err(Error::whole(cause)),
        (_, Some((encoding, bom_len)), _) => Ok((Some(encoding), bom_len)),
        (_, _, Some(label)) => {
            match Encoding::for_label_no_replacement(label.replace("latin-1", "latin1").as_bytes()) {
                Some(encoding) => Ok((Some(encoding), 0)),
                None => Err(Error::whole(format!(
                    "{label:?} is not an encoding; try utf-8, utf-16le, windows-1252 or binary"
                ))),
            }
        }
        _ if zeros_at(1) > head.len() / 4 + zeros_at(0) => Ok((Some(UTF_16LE), 0)),
        _ if zeros_at(0) > head.len() / 4 + zeros_at(1) => Ok((Some(UTF_16BE), 0)),
        _ => Ok((None, 0)),
    }
}

impl Source<'_> {
    /// What is buffered, after reading on until `is_enough` or the end. Says too whether it is all there is.
    pub fn peek(&mut self, is_enough: impl Fn(&[u8]) -> bool) -> (&[u8], bool) {
        while self.ending.is_none() && !is_enough(&self.buffer[self.consumed..]) {
            self.read_more();
        }
        (&self.buffer[self.consumed..], self.ending.is_some())
    }

    fn read_more(&mut self) {
        let mut raw = vec![0; READ_BYTES];
        match read_some(&mut self.input, &mut raw) {
            Ok(len) => {
                raw.truncate(len);
                self.ending = (len == 0).then_some(Ok(()));
                let text = self.transcode(raw);
                self.push(&text);
            }
            Err(error) => self.ending = Some(Err(error.to_string())),
        }
    }

    fn transcode(&mut self, raw: Vec<u8>) -> Vec<u8> {
        let Some(decoder) = &mut self.transcoder else { return raw };
        let mut text = vec![0; 3 * raw.len() + 16];
        let (result, _, len) = decoder.decode_to_utf8_without_replacement(&raw, &mut text, raw.is_empty());
        if result != DecoderResult::InputEmpty {
            self.ending = Some(Err(format!(
                "it is not valid {}; name the right encoding with --encoding",
                decoder.encoding().name()
            )));
        }
        text.truncate(len);
        text
    }

    fn push(&mut self, mut text: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        loop {
            if self.has_pending_return && (!text.is_empty() || self.ending.is_some()) {
                self.has_pending_return = false;
                if text.first() != Some(&b'\n') {
                    let ends_line = self.line_ends == LineEnds::Returns || text.is_empty();
                    self.buffer.push(if ends_line { b'\n' } else { b'\r' });
                }
            }
            let Some(at) = memchr::memchr(b'\r', text).filter(|_| self.line_ends != LineEnds::Untouched) else {
                return self.buffer.extend_from_slice(text);
            };
            self.buffer.extend_from_slice(&text[..at]);
            (text, self.has_pending_return) = (&text[at + 1..], true);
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

/// Tells UTF-8 from Windows-1252, which look alike until the first character beyond ASCII.
pub struct Decoder {
    encoding: Option<&'static Encoding>,
    pub is_binary: bool,
    pub notes: Vec<String>,
}

impl Decoder {
    pub fn decode<'a>(&mut self, bytes: &'a [u8]) -> Result<Cow<'a, str>, String> {
        let mixed = "it mixes UTF-8 with another encoding; mend it, or name one with --encoding";
        match (str::from_utf8(bytes), self.encoding) {
            (Ok(text), _) if text.is_ascii() => Ok(text.into()),
            (Ok(text), None) => {
                self.encoding = Some(UTF_8);
                Ok(text.into())
            }
            (Ok(text), Some(encoding)) if encoding == UTF_8 => Ok(text.into()),
            (Err(_), None) if !self.is_binary && !has_utf8_character(bytes) => {
                self.notes.push("it is not UTF-8, so it is read as Windows-1252; --encoding names another".into());
                self.encoding = Some(WINDOWS_1252);
                self.decode(bytes)
            }
            (Err(_), Some(encoding)) if encoding != UTF_8 => Ok(encoding.decode_without_bom_handling(bytes).0),
            _ => Err(mixed.into()),
        }
    }
}

fn has_utf8_character(bytes: &[u8]) -> bool {
    bytes.utf8_chunks().any(|part| !part.valid().is_ascii())
}
