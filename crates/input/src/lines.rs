use std::io::{BufRead, Read};

use bytes::Bytes;
use weirgate_api::Record;

use crate::text::Decoder;
use crate::{Error, ITEM_BYTES, too_long};

pub struct Lines<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0 }
    }

    pub fn next(&mut self, skips_blanks: bool) -> Result<Option<(u64, &[u8])>, Error> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = self.input.by_ref().take(ITEM_BYTES as u64).read_until(b'\n', &mut self.line);
            match read.map_err(|error| Error::at(self.number, error))? {
                0 => return Ok(None),
                ITEM_BYTES => return Err(Error::at(self.number, too_long())),
                _ if skips_blanks && self.line.trim_ascii().is_empty() => {}
                _ => return Ok(Some((self.number, self.line.strip_suffix(b"\n").unwrap_or(&self.line)))),
            }
        }
    }
}

/// A plain line may be text or bytes, so its encoding is never guessed.
pub fn record(line: &[u8], decoder: &Decoder) -> Result<Record, String> {
    if !decoder.is_binary && str::from_utf8(line).is_err() {
        return Err("it is not UTF-8; name its encoding, as in --encoding windows-1252, or keep its bytes with --encoding binary".into());
    }
    Ok(Record { value: Some(Bytes::copy_from_slice(line)), ..Record::default() })
}
