//! Gathers the text of a schema, and of all that it refers to.

use foldhash::HashSet;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use weirgate_api::{Error, text};
use weirgate_formats::{Format, MAX_SCHEMA_BYTES, MAX_SCHEMA_FILES, SchemaFile, SchemaId, SchemaSource};

use crate::client::{Answer, Client, Document, Reference};

/// These characters of a subject are escaped in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A message quotes this much of a name that the registry has sent.
const MAX_QUOTED_BYTES: usize = 200;

/// This says why an id gave no schema.
pub enum NoSource {
    /// Records with the id are rejects, for this reason.
    Refused(String),
    Unavailable(Error),
}

/// This is a schema whose references are being fetched.
struct Unfinished {
    file: SchemaFile,
    remaining: std::vec::IntoIter<Reference>,
}

impl From<Error> for NoSource {
    fn from(error: Error) -> Self {
        Self::Unavailable(error)
    }
}

impl Unfinished {
    fn new(name: String, document: Document) -> Self {
        let remaining = document.references.unwrap_or_default().into_iter();
        Self { file: SchemaFile { name, text: document.schema }, remaining }
    }
}

/// Fetches the schema that has this id, with its references.
pub async fn fetch(client: &Client, id: SchemaId) -> Result<SchemaSource, NoSource> {
    let path = match id {
        SchemaId::Number(number) => format!("/schemas/ids/{number}"),
        SchemaId::Guid(guid) => format!("/schemas/guids/{guid}"),
    };
    let document = match client.document(&path).await? {
        Answer::Found(document) if document.schema.len() <= MAX_SCHEMA_BYTES => document,
        Answer::Found(_) | Answer::TooLarge => return Err(too_large()),
        Answer::Missing => return Err(NoSource::Refused("the schema registry has no such schema".into())),
    };
    let format = match document.schema_type.as_deref() {
        None | Some("" | "AVRO") => Format::Avro,
        Some("PROTOBUF") => Format::Protobuf,
        Some("JSON") => Format::Json,
        Some(other) => {
            let reason = format!("that schema's type is {}, which is not Avro, Protobuf or JSON", quote(other));
            return Err(NoSource::Refused(reason));
        }
    };
    // JSON is read without its schema, so a reference that is missing must not make it a reject.
    let direct = if format == Format::Json { Vec::new() } else { document.references.unwrap_or_default() };
    let references = fetch_references(client, direct, MAX_SCHEMA_BYTES - document.schema.len()).await?;
    Ok(SchemaSource { format, text: document.schema, references })
}

/// Fetches `direct` and all that those refer to. Each is returned once, after those that it refers to itself.
///
/// As in Confluent's clients, the first reference of a name counts. That also ends any cycle.
async fn fetch_references(
    client: &Client,
    direct: Vec<Reference>,
    mut bytes_left: usize,
) -> Result<Vec<SchemaFile>, NoSource> {
    let mut direct = direct.into_iter();
    let mut seen_names = HashSet::default();
    let mut seen_versions = HashSet::default();
    let mut unfinished: Vec<Unfinished> = Vec::new();
    let mut files = Vec::new();
    loop {
        let remaining = unfinished.last_mut().map_or(&mut direct, |innermost| &mut innermost.remaining);
        let Some(reference) = remaining.next() else {
            let Some(finished) = unfinished.pop() else { return Ok(files) };
            files.push(finished.file);
            continue;
        };
        let version = (reference.subject.clone(), reference.version);
        if seen_names.contains(&reference.name) || seen_versions.contains(&version) {
            continue;
        }
        if seen_names.len() == MAX_SCHEMA_FILES {
            return Err(NoSource::Refused(format!("that schema refers to more than {MAX_SCHEMA_FILES} others")));
        }
        seen_names.insert(reference.name.clone());
        seen_versions.insert(version);
        let document = fetch_reference(client, &reference).await?;
        bytes_left = bytes_left.checked_sub(size_in_bytes(&document)).ok_or_else(too_large)?;
        unfinished.push(Unfinished::new(reference.name, document));
    }
}

async fn fetch_reference(client: &Client, reference: &Reference) -> Result<Document, NoSource> {
    // Confluent writes -1 for the latest version, but Apicurio knows only the word.
    let version = if reference.version < 0 { "latest".into() } else { reference.version.to_string() };
    let path = format!("/subjects/{}/versions/{version}", utf8_percent_encode(&reference.subject, ESCAPED));
    let mut answer = client.document(&path).await?;
    if matches!(answer, Answer::Missing) {
        // A version that was deleted softly is hidden, though old records still need it.
        answer = client.document(&format!("{path}?deleted=true")).await?;
    }
    match answer {
        Answer::Found(document) => Ok(document),
        Answer::TooLarge => Err(too_large()),
        Answer::Missing => Err(NoSource::Refused(format!(
            "that schema refers to version {version} of the subject {}, which the schema registry does not have",
            quote(&reference.subject)
        ))),
    }
}

/// Returns the size of a schema's text and of its list of references, which are both held until those are fetched.
fn size_in_bytes(document: &Document) -> usize {
    let size_of_reference = |one: &Reference| size_of::<Reference>() + one.name.len() + one.subject.len();
    document.schema.len() + document.references.iter().flatten().map(size_of_reference).sum::<usize>()
}

fn too_large() -> NoSource {
    NoSource::Refused(format!("that schema, with all that it refers to, is over {} MiB", MAX_SCHEMA_BYTES >> 20))
}

fn quote(name: &str) -> String {
    text::printable(text::cut(name, MAX_QUOTED_BYTES).as_bytes())
}
